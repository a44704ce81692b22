"""How far one partition has been fetched and read."""

from collections import deque
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from flowlet import ConnectorError

from .cluster import Position, TopicPartition
from .partition_data import PartitionData
from .positions import split_of
from .protocol import NO_EPOCH


class _Fetched(NamedTuple):
    messages: Iterator[Any]
    after: Position
    data: PartitionData | None = None


class Partition:
    """Offsets have gaps where compaction and transactions were, so progress goes by the ends of batches."""

    def __init__(self, place: TopicPartition, topic_id: int, start: Position, leader_epoch: int) -> None:
        self.place = place
        self.split = split_of(place)
        self.topic_id = topic_id
        self.offset, self.epoch = start
        """The first offset that the job has not been given, and the epoch of the batch before it, if known."""
        self.fetch_offset, self.fetch_epoch = start
        self.leader_epoch = leader_epoch
        """Of the last leader whose log is known to hold what has been fetched."""
        self.end = 0
        """The end of the log, as last heard."""
        self.stop: int | None = None
        """Where a bounded read ends."""
        self.origin: tuple[int | None, int, int] = (None, topic_id, leader_epoch)
        """The last three fields of its stored position, which reading does not change."""
        self.from_earliest = False
        """Nothing has been fetched yet, and wherever the log begins is the right place to start."""
        self.listed_end = 0
        """The messages before this were written before the partitions were last listed."""
        self.has_faults = False
        """Some message may have a `fault`."""
        self.moved = False
        """Until then its stored position stands, which may have an epoch that it lacks."""
        self.fetched_at = 0.0
        self.buffered_bytes = 0
        self.buffer: deque[_Fetched] = deque()

    @property
    def lag(self) -> int:
        return max(0, (self.end if self.stop is None else self.stop) - self.offset)

    @property
    def has_unfetched(self) -> bool:
        return self.fetch_offset < (self.end if self.stop is None else self.stop)

    @property
    def all_fetched(self) -> bool:
        return self.stop is not None and self.fetch_offset >= self.stop

    @property
    def finished(self) -> bool:
        return self.stop is not None and self.offset >= self.stop

    @property
    def next_fetch(self) -> Position:
        return Position(self.fetch_offset, self.leader_epoch)

    def add(self, fetched: PartitionData, check_crcs: bool) -> None:
        self.end, self.from_earliest = max(self.end, fetched.end), False
        if fetched.batches and (next_offset := fetched.batches[-1].next_offset) > self.fetch_offset:
            messages = _from(self.fetch_offset, fetched.messages(check_crcs))
            self._buffer(_Fetched(messages, Position(next_offset, fetched.epoch), fetched))
            self.buffered_bytes += len(fetched.data)

    def jump(self, offset: int, epoch: int = NO_EPOCH) -> None:
        """Goes on from another offset once the buffer has been read."""
        self._buffer(_Fetched(iter(()), Position(offset, epoch)))
        self.listed_end = 0

    def take(self, limit: int, check_crcs: bool) -> list[Any]:
        """Up to `limit` messages of one epoch. The offset moves even when there are none."""
        taken: list[Any] = []
        if self.buffer:
            self.moved |= self.buffer[-1].after != (self.offset, self.epoch) or len(self.buffer) > 1
            self.epoch = self.buffer[0].after.epoch
        while self.buffer and len(taken) < limit and (fetched := self.buffer[0]).after.epoch == self.epoch:
            before = len(taken)
            try:
                taken += islice(fetched.messages, limit - before)
            except UnicodeDecodeError:
                assert fetched.data is not None
                first, self.has_faults = taken[-1].offset + 1 if len(taken) > before else self.offset, True
                self.buffer[0] = fetched._replace(messages=_from(first, fetched.data.messages(check_crcs, slowly=True)))
                continue
            except Exception as error:
                raise ConnectorError(f"{self.place} cannot be read after offset {self.offset}: {error}") from error
            if len(taken) == limit:
                self.offset = taken[-1].offset + 1
            else:
                self.buffer.popleft()
                self.offset = fetched.after.offset
                self.buffered_bytes -= len(fetched.data.data) if fetched.data else 0
        if self.stop is not None and self.offset > self.stop:
            self.offset = self.stop
            return [message for message in taken if message.offset < self.stop]
        return taken

    def put_back(self, messages: list[Any], offset: int) -> None:
        """Undoes the last `take`, which began at `offset`."""
        self.buffer.appendleft(_Fetched(iter(messages), Position(self.offset, self.epoch)))
        self.offset = offset

    def _buffer(self, fetched: _Fetched) -> None:
        self.buffer.append(fetched)
        self.fetch_offset, self.fetch_epoch = fetched.after


def _from(first: int, messages: Iterator[Any]) -> Iterator[Any]:
    return dropwhile(lambda message: message.offset < first, messages)
