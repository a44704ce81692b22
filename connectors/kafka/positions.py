"""What a checkpoint holds for each partition."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from flowlet import SourceContext

from ..brokers import KnownTopic, KnownTopics
from ..workers import owns
from .cluster import Position, TopicPartition
from .protocol import NO_EPOCH

# Format 1 has the origins of all partitions under this split, and a bare offset for each partition that has moved.
_ORIGINS = "origins"


class Stored(NamedTuple):
    """A partition's position. It is stored as a plain tuple."""

    offset: int
    epoch: int | None
    """Of the batch before the offset. None until the partition has moved."""
    stop: int | None
    """The end of a bounded read."""
    topic_id: int
    leader_epoch: int
    """Of a leader whose log had the stop, and the offset at which the run began."""

    @property
    def position(self) -> Position:
        return Position(self.offset, self.leader_epoch if self.epoch is None else self.epoch)


def split_of(place: TopicPartition) -> str:
    return f"{place.topic}-{place.partition}"


def place_of(split: str) -> TopicPartition:
    topic, _, number = split.rpartition("-")
    return TopicPartition(topic, int(number))


def stored_in(positions: Mapping[str, Any], split: str) -> Stored | None:
    return Stored(*positions[split]) if split in positions else None


def splits_in(positions: Mapping[str, Any]) -> list[str]:
    """Those of partitions. The name of a note has no number."""
    return [split for split in positions if "-" in split]


def convert_format_1(context: SourceContext, known: KnownTopics) -> None:
    """Moves each origin into its partition's position. The rest stay for as long as another worker may need them."""
    positions = context.positions
    if _ORIGINS not in positions:
        return
    topics: dict[str, KnownTopic] = {}
    needed = False
    for split, (first, stop, topic_id) in positions[_ORIGINS].items():
        name = place_of(split).topic
        topics[name] = KnownTopic(0, False, topics.get(name, KnownTopic()).bounded + (stop is not None))
        if isinstance(offset := positions.get(split, first), int):
            if owns(context, split):
                context.set_position(split, (offset, None, stop, topic_id, NO_EPOCH))
            else:
                needed = True
    if known.fresh:
        known.note(topics)
    if not needed:
        context.forget_split(_ORIGINS)
