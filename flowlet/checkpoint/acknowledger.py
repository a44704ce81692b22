"""Tells a source which of its positions are durable."""

from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.runtime.reader import Reader


class Acknowledger:
    def __init__(self, reader: Reader, conditions: Conditions) -> None:
        self.reader = reader
        self._conditions = conditions
        self._at_cut: dict[str, Any] | None = None
        self._durable: dict[str, Any] | None = None

    @property
    def done(self) -> bool:
        return self._durable is None

    def cut(self) -> None:
        if self.reader.opened:
            self._at_cut = dict(self.reader.positions)

    def release(self) -> None:
        self._durable = self._at_cut

    async def run(self) -> None:
        while True:
            await self._conditions.until(lambda: not self.done)
            positions = self._durable
            assert positions is not None
            await self.reader.source.commit(positions)
            if self._durable is positions:
                self._durable = None
                self._conditions.notify()
