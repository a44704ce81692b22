"""Gives records their keys. The channel after it does the routing."""

from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.frame import Frame
from flowlet.core.selectors import Selector

from .base import Context
from .stateless import Selecting
from .stats import KeySample, OperatorStats


class KeyBy(Selecting):
    def __init__(self, context: Context, selector: Selector) -> None:
        super().__init__(context, selector)
        self._sample = KeySample()

    def process(self, batch: Batch, port: int) -> None:
        batch, keys = self.keys_for(batch)
        self._sample.note(keys)
        self.outputs.emit(batch.with_keys(keys))

    def keys_for(self, batch: Batch) -> tuple[Batch, Any]:
        """The records that did not fail, and their keys."""
        return self._keys_of_frame(batch) if isinstance(batch, Frame) else self._keys_of_rows(batch)

    def _keys_of_rows(self, batch: Batch) -> tuple[Batch, Any]:
        return self.guard.select_keys(self._selector, batch)

    def _keys_of_frame(self, frame: Frame) -> tuple[Batch, Any]:
        from flowlet.frames.keys import all_valid

        if (column := frame.column(self._selector.path)) is not None and all_valid(column):
            return frame, column
        kept, keys = self._keys_of_rows(frame.numbered_rows())
        return frame.pick(kept.keys), keys

    def stats(self) -> OperatorStats:
        return super().stats()._replace(keys=self._sample)


def keys_of(batch: Batch) -> list[Any]:
    """A stream that was never keyed has the one key None."""
    return [None] * len(batch) if batch.keys is None else batch.keys
