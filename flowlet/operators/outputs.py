"""Where an operator's records go: to the next step of its chain, or towards a channel."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

from flowlet.core.batch import Batch
from flowlet.core.counters import Counters
from flowlet.core.times import START_OF_TIME

MAIN = "main"
LATE = "late"
DEAD_LETTERS = "dead letters"

# Each step of a chain takes three or four frames of Python's stack.
_MOST_NESTED_STEPS = 8


def side_port(name: str) -> str:
    return f"side output {name}"


class Receiver(Protocol):
    def receive(self, batch: Batch) -> None: ...

    def advance(self, watermark: int) -> None: ...


class _Trampoline:
    """Makes calls one after another that would otherwise nest. All are done when the first returns."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[[Any], None], Any]] = deque()

    def call(self, method: Callable[[Any], None], argument: Any) -> None:
        calls = self._calls
        calls.append((method, argument))
        if len(calls) > 1:  # The first stays there while it runs.
            return
        try:
            while calls:
                method, argument = calls[0]
                method(argument)
                calls.popleft()
        finally:
            calls.clear()


class _Bounced:
    def __init__(self, receiver: Receiver, trampoline: _Trampoline) -> None:
        self._receiver = receiver
        self._call = trampoline.call

    def receive(self, batch: Batch) -> None:
        self._call(self._receiver.receive, batch)

    def advance(self, watermark: int) -> None:
        self._call(self._receiver.advance, watermark)


class Outputs:
    """An operator's named ports. What is emitted to a port that nothing consumes is dropped."""

    def __init__(self, counters: Counters) -> None:
        self.watermark = START_OF_TIME
        self._counters = counters
        self._receivers: defaultdict[str, list[Receiver]] = defaultdict(list)
        # How many steps of its chain come before this one, and what they all share.
        self._depth = 0
        self._trampoline = _Trampoline()

    def connect(self, port: str, receiver: Receiver) -> None:
        self._receivers[port].append(receiver)

    def chain(self, port: str, receiver: Receiver, its_outputs: "Outputs") -> None:
        """Connects the next step of a chain, from the head on. However long that gets, the stack stays shallow."""
        its_outputs._depth, its_outputs._trampoline = self._depth + 1, self._trampoline
        nests = its_outputs._depth % _MOST_NESTED_STEPS
        self.connect(port, receiver if nests else _Bounced(receiver, self._trampoline))

    def consumed(self, port: str) -> bool:
        return port in self._receivers

    def emit(self, batch: Batch, port: str = MAIN) -> None:
        if not (size := len(batch.values)):
            return
        if port not in (LATE, DEAD_LETTERS):
            self._counters.records_out += size
        for receiver in self._receivers.get(port, ()):
            receiver.receive(batch)

    def advance(self, watermark: int) -> None:
        if watermark > self.watermark:
            self.watermark = watermark
            self.announce()

    def announce(self) -> None:
        for receivers in self._receivers.values():
            for receiver in receivers:
                receiver.advance(self.watermark)
