"""How far one partition has been fetched and read."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from flowlet import ConnectorError

from .cluster import TopicPartition
from .partition_data import PartitionData


def split_of(place: TopicPartition) -> str:
    return f"{place.topic}-{place.partition}"


class _Fetched(NamedTuple):
    messages: Iterator[Any]
    next_offset: int
    size: int


class Partition:
    """Offsets have gaps where compaction and transactions were, so progress goes by the ends of batches."""

    def __init__(self, place: TopicPartition, topic_id: int, offset: int, end: int, stop: int | None) -> None:
        self.place = place
        self.split = split_of(place)
        self.topic_id = topic_id
        self.offset = offset
        """The first offset that the job has not been given."""
        self.fetch_offset = offset
        self.end = end
        """The end of the log, as last heard."""
        self.stop = stop
        """Where a bounded read ends."""
        self.from_earliest = False
        """Nothing has been fetched yet, and wherever the log begins is the right place to start."""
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

    def add(self, fetched: PartitionData, check_crcs: bool) -> None:
        self.end, self.from_earliest = max(self.end, fetched.end), False
        if fetched.batches and (next_offset := fetched.batches[-1].next_offset) > self.fetch_offset:
            first = self.fetch_offset
            messages = chain.from_iterable(fetched.visible_batches(check_crcs))
            self._buffer(dropwhile(lambda message: message.offset < first, messages), next_offset, fetched.size)

    def jump(self, offset: int) -> None:
        """Goes on from another offset once the buffer has been read."""
        self._buffer(iter(()), offset, 0)

    def take(self, limit: int) -> list[Any]:
        """Up to `limit` messages. The offset moves even when there are none."""
        taken: list[Any] = []
        while self.buffer and len(taken) < limit:
            fetched = self.buffer[0]
            try:
                taken += islice(fetched.messages, limit - len(taken))
            except Exception as error:
                raise ConnectorError(f"{self.place} cannot be read after offset {self.offset}: {error}") from error
            if len(taken) == limit:
                self.offset = taken[-1].offset + 1
            else:
                self.buffer.popleft()
                self.offset = fetched.next_offset
                self.buffered_bytes -= fetched.size
        if self.stop is not None and self.offset > self.stop:
            self.offset = self.stop
            return [message for message in taken if message.offset < self.stop]
        return taken

    def put_back(self, messages: list[Any], offset: int) -> None:
        """Undoes the last `take`, which began at `offset`."""
        self.buffer.appendleft(_Fetched(iter(messages), self.offset, 0))
        self.offset = offset

    def _buffer(self, messages: Iterator[Any], next_offset: int, size: int) -> None:
        self.buffer.append(_Fetched(messages, next_offset, size))
        self.fetch_offset = next_offset
        self.buffered_bytes += size
