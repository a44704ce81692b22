"""What the sources for Kafka and Pulsar do alike with messages."""

from collections.abc import Mapping
from typing import NamedTuple

from flowlet import ConnectorError, SourceContext, connector_log

from .arguments import spell_ms
from .workers import owns

# The position of this split is the `start` of the last run as text, a time in UTC.
_START = "start"
# The position of this one has a KnownTopic by name.
_TOPICS = "topics"


class KnownTopic(NamedTuple):
    """What is known of a topic as a whole. It is stored as a plain tuple."""

    partitions: int = 0
    """How many it had when the job met it. Any further one was added since, and is read in full."""
    at_start: bool = False
    """Whether `start` applies to those."""
    bounded: int = 0
    """How many partitions a bounded read covers, if the last run was one."""

    def starts(self, number: int) -> bool:
        return self.at_start and number < self.partitions


class KnownTopics:
    """The topics that a job has met. They tell what it means that a partition has no position.

    Positions cannot, since a worker may own none of a topic's partitions yet. So each worker keeps this note for all
    topics, and any worker's copy serves after a change of their number.
    """

    def __init__(self, context: SourceContext) -> None:
        self.topics = {name: KnownTopic(*each) for name, each in context.positions.get(_TOPICS, {}).items()}
        self._context = context

    @property
    def fresh(self) -> bool:
        return _TOPICS not in self._context.positions

    def note(self, topics: Mapping[str, KnownTopic]) -> None:
        """Even none are stored, so that a pattern's first topics count as having appeared since."""
        if self.fresh or not topics.items() <= self.topics.items():
            self.topics.update(topics)
            self._context.set_position(_TOPICS, {name: tuple(each) for name, each in self.topics.items()})
            self._context.request_checkpoint()


def note_start(context: SourceContext, start: str, source: str) -> None:
    """Tells once that a changed `start` does not move a job that has positions."""
    former = context.positions.get(_START)
    if former != start and owns(context, _START):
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


def report_lost_history(partition: object, from_ms: int, why: str, skip: bool) -> None:
    what = f"may no longer have all messages since {spell_ms(from_ms)}, because {why}"
    report_loss(partition, what if skip else f"{what}. Rewind to a later time, or to 1970-01-01T00:00Z for all", skip)


def report_loss(partition: object, what: str, skip: bool) -> None:
    if not skip:
        raise ConnectorError(f'{partition} {what}. To go on with what it has now, pass on_data_loss="skip"')
    connector_log.warning("%s %s. Going on with what it has now", partition, what)
