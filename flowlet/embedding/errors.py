"""What senders and subscribers are told."""

from flowlet.core.errors import ConnectorError


class InboxFull(ConnectorError):
    """The job had no credit within the timeout. The record was not accepted."""


class InboxClosed(ConnectorError):
    """The job is not taking records. The record was not accepted, unless this is an InboxUnconfirmed."""


class InboxUnconfirmed(InboxClosed):
    """The job may have the record, but no checkpoint confirmed it. Without `Inbox(id=)` a resend may double it."""


class Unloadable(InboxClosed):
    """The process that runs a shared job has other classes. A later one may take the record."""


class NoReply(ConnectorError):
    """The question counts, but its answer did not come in time."""


class FeedOverflow(ConnectorError):
    """A subscriber that must not lose records has fallen too far behind, or its shared job has moved."""


def not_accepted(reason: str, failure: BaseException | None = None) -> str:
    return f"the record was not accepted: {reason}" + (f": {failure}" if failure else "")


def unconfirmed(reason: str) -> str:
    return f"it is unknown whether the record will count: {reason}"
