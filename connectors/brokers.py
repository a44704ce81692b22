"""What the sources for Kafka and Pulsar do alike with messages."""

from typing import TYPE_CHECKING, Any, TypeVar

from flowlet import ConnectorError, SourceContext, connector_log

if TYPE_CHECKING:
    import typing_extensions

    # Without `decode`, a value is whatever its JSON holds.
    V = typing_extensions.TypeVar("V", default=Any)
else:
    V = TypeVar("V")

# The position of this split is the `start` of the last run.
_START = "start"


def note_start(context: SourceContext, start: str, source: str) -> None:
    """Tells once that a changed `start` does not move a job that has positions."""
    former = context.positions.get(_START)
    if former != start:
        context.set_position(_START, start)
        if former is not None:
            connector_log.warning(
                "%s's start has changed from %s to %s, but the job goes on from its stored positions. "
                "To read again from a time, use --rewind-to",
                *(source, former, start),
            )


def undecodable(which: str, cause: Exception) -> ConnectorError:
    error = ConnectorError(f"the message {which} cannot be decoded: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def report_loss(partition: object, what: str, skip: bool) -> None:
    if not skip:
        raise ConnectorError(f'{partition} {what}. To go on with what it has now, pass on_data_loss="skip"')
    connector_log.warning("%s %s. Going on with what it has now", partition, what)
