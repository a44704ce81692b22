"""The records that an async step holds, and the order in which they may leave it."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

# Checkpoints store these numbers.
UNFINISHED: Final = 0
SUCCEEDED: Final = 1
FAILED: Final = 2


@dataclass(slots=True, eq=False)
class Call:
    """One record, from its arrival until its outcome is emitted."""

    record: Any
    # What a checkpoint keeps: the input as bytes, then the result, or the record and its error.
    stored: Any
    timestamp: int | None
    key: Any
    watermark: int
    status: int = UNFINISHED
    behind_its_key: bool = False
    next_of_key: "Call | None" = None


class Backlog:
    """Finished calls leave in the order in which their records came."""

    def __init__(self) -> None:
        # Not a dict, which is slow to find its first entry after many deletions.
        self._calls: OrderedDict[Call, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[Call]:
        return iter(self._calls)

    @property
    def oldest(self) -> Call | None:
        return next(iter(self._calls), None)

    @property
    def ready(self) -> bool:
        """Whether `take` has something to do."""
        oldest = self.oldest
        return oldest is not None and oldest.status != UNFINISHED

    def add(self, call: Call) -> None:
        self._calls[call] = None

    def note_finished(self, call: Call) -> None:
        """Is told of each call as it ends."""

    def take(self, limit: int, watermark: int) -> tuple[list[Call], list[int]]:
        """The calls that leave now, with the watermark that each is to have. `watermark` is the last one emitted."""
        leaving: list[Call] = []
        for call in self._calls:
            if call.status == UNFINISHED or len(leaving) == limit:
                break
            leaving.append(call)
        for call in leaving:
            self._remove(call)
        return leaving, [call.watermark for call in leaving]

    def _remove(self, call: Call) -> None:
        del self._calls[call]


class UnorderedBacklog(Backlog):
    """Calls leave as they finish, with two exceptions.

    With `by_key`, none overtakes an earlier one of its key. And a record that came behind its watermark does not
    overtake that watermark, so the order in which calls end never decides what is late.
    """

    def __init__(self, by_key: bool) -> None:
        super().__init__()
        self._by_key = by_key
        self._newest_of_key: dict[Any, Call] = {}
        self._finished: deque[Call] = deque()
        # Finished calls that wait for their watermark. Each leaves when it has become the oldest.
        self._passed_over: set[Call] = set()

    @property
    def ready(self) -> bool:
        return bool(self._finished) or super().ready

    def add(self, call: Call) -> None:
        self._calls[call] = None
        if self._by_key:
            if (previous := self._newest_of_key.get(call.key)) is not None:
                previous.next_of_key, call.behind_its_key = call, True
            self._newest_of_key[call.key] = call

    def note_finished(self, call: Call) -> None:
        if not call.behind_its_key:
            self._finished.append(call)

    def take(self, limit: int, watermark: int) -> tuple[list[Call], list[int]]:
        if not self._finished or self.oldest in self._passed_over:
            return super().take(limit, watermark)
        leaving: list[Call] = []
        while self._finished and len(leaving) < limit:
            call = self._finished.popleft()
            if call not in self._calls:
                continue
            if call.watermark <= watermark or call.timestamp is None or call.timestamp >= call.watermark:
                self._remove(call)
                leaving.append(call)
            else:
                self._passed_over.add(call)
        return leaving, [watermark] * len(leaving)

    def _remove(self, call: Call) -> None:
        del self._calls[call]
        self._passed_over.discard(call)
        if (successor := call.next_of_key) is not None:
            call.next_of_key, successor.behind_its_key = None, False
            if successor.status != UNFINISHED:
                self._finished.append(successor)
        elif self._by_key:
            del self._newest_of_key[call.key]
