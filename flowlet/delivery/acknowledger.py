"""Tells a source which of its positions are durable."""

from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.runtime.reader import Reader


class Acknowledger:
    """Keeps a source's positions by checkpoint, and passes on the newest that are durable."""

    def __init__(self, reader: Reader, conditions: Conditions) -> None:
        self.reader = reader
        self._conditions = conditions
        self._sealed: dict[int, dict[str, Any]] = {}
        self._durable: dict[str, Any] | None = None

    @property
    def done(self) -> bool:
        return self._durable is None

    def seal(self, checkpoint: int, positions: dict[str, Any]) -> None:
        if self.reader.opened:
            self._sealed[checkpoint] = positions

    def release(self, up_to: int) -> None:
        for checkpoint in [number for number in self._sealed if number <= up_to]:
            self._durable = self._sealed.pop(checkpoint)

    async def run(self) -> None:
        while True:
            await self._conditions.until(lambda: not self.done)
            positions = self._durable
            assert positions is not None
            await self.reader.source.commit(positions)
            if self._durable is positions:
                self._durable = None
                self._conditions.notify()
