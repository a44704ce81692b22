"""What `ctx.list` returns."""

from collections.abc import Iterable, Iterator
from typing import Any

from flowlet.core.times import START_OF_TIME
from flowlet.core.ttl import Lifetime
from flowlet.state.kinds import PairTable, ValueTable
from flowlet.state.table import StateTable

from .handles import UNCHANGING, Handle
from .key_context import KeyContext

# Part of the stored format.
_CHUNK = 32


class List(Handle):
    """Items keep their positions while the front moves on.

    None expires before the one in front of it, whatever its own deadline says. So to renew the first renews all.
    """

    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None) -> None:
        super().__init__(context, name, ttl)
        # {key: (first position, position after the last)} and {(key, position // _CHUNK): items}
        self._ends: StateTable = context.open_table(name, ValueTable)
        self._chunks: PairTable = context.open_table(name, PairTable)

    def append(self, item: Any) -> None:
        key = self._context.key
        first, stop = self._span()
        if stop % _CHUNK:
            self._chunks.get((key, stop // _CHUNK)).append(item)
        else:
            self._chunks.put((key, stop // _CHUNK), [item])
        self._ends.changed[key] = (first, stop + 1)
        if self._ttl is not None:
            # Items from before the list had a TTL would hold up all that follow them.
            start = stop
            while start > first and self._context.deadline((self._name, start - 1)) is None:
                start -= 1
            self._refresh(start, stop + 1)

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def popleft(self) -> Any:
        first, stop = self._span()
        if first == stop:
            raise IndexError(f"popleft from the empty {self._name}")
        item = self._chunks.get((self._context.key, first // _CHUNK))[first % _CHUNK]
        context = self._context
        context.walks.read_past(self._name, first)
        if context.expiring and (deadline := self._outlasting(first, first + 1)) is not None:
            context.postpone((self._name, first + 1), deadline)
        self._remove(first)
        return item

    def clear(self) -> None:
        if ends := self._ends.peek(self._context.key):
            self._context.walks.read_past(self._name)
            self._remove(ends[1] - 1)

    def __getitem__(self, index: int) -> Any:
        position = self._read_span()[index]
        if not isinstance(position, int):
            raise TypeError(f"the {self._name} takes no slice: make a list(...) of it first")
        return self._chunk(position // _CHUNK)[position % _CHUNK]

    def __iter__(self) -> Iterator[Any]:
        if not (span := self._read_span()):
            return iter(())

        def read(position: int, _: int) -> tuple[list[Any], int]:
            number, index = divmod(position, _CHUNK)
            return self._chunk(number)[index : span.stop - number * _CHUNK], (number + 1) * _CHUNK

        if len(span) > _CHUNK:
            return self._context.walks.begin(self._name, read, span)
        items = [item for n in range(span.start // _CHUNK, -(-span.stop // _CHUNK)) for item in self._chunk(n)]
        return iter(items[span.start % _CHUNK :])

    def __len__(self) -> int:
        first, stop = self._span()
        return stop - first

    def _span(self) -> tuple[int, int]:
        context = self._context
        ends: tuple[int, int] = self._ends.peek(context.key, (0, 0))
        if context.expiring:
            alive = ends[0]
            while alive < ends[1] and context.expired((self._name, alive)):
                alive += 1
            if alive > ends[0]:
                self._remove(alive - 1)
                ends = self._ends.peek(context.key, (0, 0))
        return ends

    def _read_span(self) -> range:
        first, stop = self._span()
        if self._reads_refresh and first < stop:
            self._refresh(first, first + 1)
            front, back = (self._context.deadline((self._name, position)) for position in (first, stop - 1))
            assert front is not None
            # The others have their deadlines from no TTL, from one in the other time, or from a longer one.
            if back is None or back[2] != front[2] or (back[0] > front[0] and not front[2]):
                self._refresh(first + 1, stop)
        return range(first, stop)

    def _outlasting(self, position: int, later: int) -> int | None:
        """An item's deadline, if it is after that of the later item and in the same time."""
        own, other = self._context.deadline((self._name, position)), self._context.deadline((self._name, later))
        return own[0] if own and other and own[2] == other[2] and own[0] > other[0] else None

    def _revisit(self, subkey: int) -> None:
        context = self._context
        first = self._ends.peek(context.key)[0]
        if (deadline := self._outlasting(first, subkey)) is None or context.expired((self._name, first)):
            super()._revisit(subkey)
        else:
            context.postpone((self._name, subkey), deadline)

    def _chunk(self, number: int) -> list[Any]:
        pair = (self._context.key, number)
        chunk: list[Any] = self._chunks.peek(pair)
        return chunk if UNCHANGING.issuperset(map(type, chunk)) else self._chunks.get(pair)

    def _refresh(self, start: int, stop: int) -> None:
        assert self._ttl is not None
        for position in range(start, stop):
            before = self._context.deadline((self._name, position - 1))
            comparable = before is not None and before[2] == (self._ttl.time == "event")
            self._context.refresh(
                (self._name, position), self._ttl, before[0] if before and comparable else START_OF_TIME
            )

    def _remove(self, subkey: int) -> None:
        """Removes the items up to and including that position."""
        context, key, front = self._context, self._context.key, subkey + 1
        first, stop = self._ends.peek(key)
        if context.expiring:
            for position in range(first, front):
                context.release((self._name, position))
        for number in range(first // _CHUNK, -(-stop // _CHUNK) if front == stop else front // _CHUNK):
            self._chunks.delete((key, number))
        if front == stop:
            self._ends.delete(key)
            return
        self._ends.changed[key] = (front, stop)
        if gone := front % _CHUNK:
            self._chunks.get((key, front // _CHUNK))[:gone] = [None] * gone
