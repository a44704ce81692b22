"""Where an operator's records go: to the next step of its chain, or towards a channel."""

from collections import defaultdict
from typing import Protocol

from flowlet.core.batch import Batch
from flowlet.core.counters import Counters
from flowlet.core.times import START_OF_TIME

MAIN = "main"
LATE = "late"
DEAD_LETTERS = "dead letters"


def side_port(name: str) -> str:
    return f"side output {name}"


class Receiver(Protocol):
    def receive(self, batch: Batch) -> None: ...

    def advance(self, watermark: int) -> None: ...


class Outputs:
    """An operator's named ports. What is emitted to a port that nothing consumes is dropped."""

    def __init__(self, counters: Counters) -> None:
        self.watermark = START_OF_TIME
        self._counters = counters
        self._receivers: defaultdict[str, list[Receiver]] = defaultdict(list)

    def connect(self, port: str, receiver: Receiver) -> None:
        self._receivers[port].append(receiver)

    def consumed(self, port: str) -> bool:
        return port in self._receivers

    def emit(self, batch: Batch, port: str = MAIN) -> None:
        if not batch:
            return
        if port not in (LATE, DEAD_LETTERS):
            self._counters.records_out += len(batch)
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
