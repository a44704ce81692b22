"""Deals one subtask's output to the channels of the next step."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.frame import Frame
from flowlet.core.keys import KEY_GROUPS, key_group, plain_key_groups, subtask_of_group, whole_number, worker_of_group
from flowlet.core.times import END_OF_TIME
from flowlet.operators.key_by import keys_of
from flowlet.plan.planner import Edge

from .channel import Channel
from .outgoing import Outgoing

# Hashing a key in Python costs ten times a dict lookup, unless there are too many to remember.
_REMEMBERED_KEYS = 65_536


class _Owners(dict[Any, int]):
    def __init__(self, find: Callable[[Any], int]) -> None:
        self._find = find
        self.overflowed = False

    def __missing__(self, key: Any) -> int:
        if len(self) >= _REMEMBERED_KEYS:
            self.clear()
            self.overflowed = True
        owner = self[key] = self._find(key)
        return owner


class Router:
    """Deals one subtask's output to the channels of an edge. Every channel gets every watermark."""

    def __init__(self, edge: Edge, channels: Sequence[Channel | Outgoing], random: Random) -> None:
        self._channels = channels
        self._routing = edge.routing
        self._keeps_keys = edge.tap.keyed
        self._carries_watermarks = edge.carries_watermarks
        owner = worker_of_group if edge.crosses else subtask_of_group
        # A table for `bytes.translate`.
        self._by_group = bytes(owner(group % KEY_GROUPS, len(channels)) for group in range(256))
        self._random = random
        self._next = 0
        self._owners = _Owners(self._owner)
        # While the receiver is filled from a table.
        self.muted = self.holds_watermarks = False

    def receive(self, batch: Batch) -> None:
        if self.muted:
            return
        keys = batch.keys if self._keeps_keys else None
        watermarks = batch.watermarks if self._carries_watermarks and not self.holds_watermarks else None
        sent = type(batch)(batch.values, batch.timestamps, keys, watermarks, None, batch.bounds)
        channels = self._channels
        if len(channels) == 1 or self._routing == "broadcast":
            for channel in channels:
                channel.put(sent)
            return
        if isinstance(sent, Frame):
            self._deal_frame(batch, sent)
            return
        shares: list[list[int]] = [[] for _ in channels]
        for index, target in enumerate(self._targets(batch)):
            shares[target].append(index)
        for channel, share in zip(channels, shares):
            if share:
                channel.put(sent.pick(share))

    def advance(self, watermark: int) -> None:
        if (self._carries_watermarks or watermark == END_OF_TIME) and not self.holds_watermarks:
            for channel in self._channels:
                channel.put_watermark(watermark)

    def _deal_frame(self, frame: Any, sent: Frame) -> None:
        from flowlet.frames.keys import dealt, owners_of

        by_key = self._routing in ("key", "partition")
        targets = owners_of(frame, self._owners.__getitem__) if by_key else self._targets(frame)
        for channel, share in zip(self._channels, dealt(sent, targets, len(self._channels))):
            if share:
                channel.put(share)

    def _targets(self, batch: Batch) -> Sequence[int]:
        size, width = len(batch), len(self._channels)
        if self._routing in ("key", "partition"):
            owners, keys = self._owners, keys_of(batch)
            if owners.overflowed and self._routing == "key" and (groups := plain_key_groups(keys)):
                return groups.translate(self._by_group)
            return [owners[key] for key in keys]
        if self._routing == "shuffle":
            return self._random.choices(range(width), k=size)
        first, self._next = self._next, (self._next + size) % width
        return [turn % width for turn in range(first, first + size)]

    def _owner(self, key: Any) -> int:
        if self._routing == "partition" and (number := whole_number(key)) is not None:
            return number % len(self._channels)
        return self._by_group[key_group(key)]
