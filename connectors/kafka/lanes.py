"""Messages on their way out, sorted by partition and packed into batches."""

import asyncio
import time
from collections import defaultdict
from itertools import count
from typing import Any

from .batches import murmur2
from .cluster import Cluster, TopicPartition
from .encoding import Message

_MOST_CACHED_KEYS = 100_000
_LONGEST_CACHED_KEY = 128
# Hashing this many new keys, or packing four times as many messages, takes under a millisecond.
_STRIDE = 128
_QUANTUM_SECONDS = 0.001


class Partitioner:
    """A key goes where the Java client sends it. Messages without one stay together, and take turns by batch."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hashes: dict[bytes | None, int] = {}
        self._turns = count()

    def hash(self, key: bytes) -> int:
        code: int = murmur2(key) & 0x7FFFFFFF  # type: ignore[no-untyped-call]
        if len(key) <= _LONGEST_CACHED_KEY:
            if len(self._hashes) >= _MOST_CACHED_KEYS:
                self._hashes.clear()
            self._hashes[key] = code
        return code

    async def sort(self, topics: set[str], messages: list[Message], into: "Lanes") -> None:
        """It adds all the messages, or raises and adds none."""
        sizes = {topic: len(self._cluster.topic(topic).leaders) for topic in topics}
        lanes: dict[str, defaultdict[int, list[Message]]] = {topic: defaultdict(list) for topic in sizes}
        turn, cached = next(self._turns), self._hashes.get
        for start in range(0, len(messages), _STRIDE):
            for message in messages[start : start + _STRIDE]:
                topic, key = message[0], message[1]
                code = turn if key is None else cached(key) or self.hash(key)
                lanes[topic][code % sizes[topic]].append(message)
            await into.breathe()
        for topic, partitions in lanes.items():
            for number, sorted_messages in partitions.items():
                into.add(TopicPartition(topic, number), sorted_messages)


class Lanes:
    """Messages leave only when Kafka has them, and packing the same ones again gives the same batch."""

    def __init__(self) -> None:
        self.waiting: dict[TopicPartition, list[Message]] = {}
        self.size = 0
        self._now_ms = time.time_ns() // 1_000_000
        self._breathe_at = time.perf_counter() + _QUANTUM_SECONDS

    def add(self, place: TopicPartition, messages: list[Message]) -> None:
        self.waiting.setdefault(place, []).extend(messages)
        self.size += len(messages)

    def remove(self, place: TopicPartition, sent: int) -> None:
        self.size -= sent
        del self.waiting[place][:sent]
        if not self.waiting[place]:
            del self.waiting[place]

    async def pack(self, place: TopicPartition, builder: Any) -> int:
        """Fills a batch from the front of a lane, and returns how many messages it took."""
        messages, append, now_ms = self.waiting[place], builder.append, self._now_ms
        for start in range(0, len(messages), 4 * _STRIDE):
            for index, (_, key, value, timestamp, headers) in enumerate(messages[start : start + 4 * _STRIDE], start):
                if append(index, now_ms if timestamp is None else timestamp, key, value, headers or []) is None:
                    return index
            await self.breathe()
        return len(messages)

    async def breathe(self) -> None:
        if time.perf_counter() >= self._breathe_at:
            await asyncio.sleep(0)
            self._breathe_at = time.perf_counter() + _QUANTUM_SECONDS
