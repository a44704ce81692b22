"""What senders and subscribers are told."""

from flowlet import ConnectorError


class InboxFull(ConnectorError):
    """The job had no credit within the timeout. The record was not accepted."""


class InboxClosed(ConnectorError):
    """The job is not taking records. The record was not accepted, unless this is an InboxUnconfirmed."""


class InboxUnconfirmed(InboxClosed):
    """The job took the record, but no checkpoint confirmed it. It may count or not, so a resend may double it."""


class FeedOverflow(ConnectorError):
    """A subscriber with `when_full="disconnect"` fell too far behind."""
