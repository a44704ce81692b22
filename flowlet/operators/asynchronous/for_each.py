"""Calls a function for its effect, at least once for each record."""

from dataclasses import replace
from inspect import isawaitable
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.options import is_async
from flowlet.operators.base import Context
from flowlet.operators.guard import last_index

from .backlog import SUCCEEDED, Call, UnorderedBacklog
from .caller import Caller
from .map_async import MapAsync, Overlap


class ForEach(MapAsync):
    """A plain function is called on the spot, until it returns something to await, as a lambda may."""

    def __init__(self, context: Context, caller: Caller, overlap: Overlap) -> None:
        super().__init__(context, caller, overlap)
        # There is no output whose order could matter.
        self._backlog = UnorderedBacklog(by_key=False)
        self._inline = not is_async(caller.fn) and caller.retry is None
        # Until a call has shown otherwise, the function may be a lambda around an async one.
        self._known_plain = False

    def process(self, batch: Batch, port: int) -> None:
        if not self._inline or self.busy:
            super().process(batch, port)
            return
        encoded = [] if self._known_plain else self._encode(batch.values)
        rest = self._call_inline(batch)
        if rest:
            self._take(rest, encoded[-len(rest) :] or self._encode(rest.values))
        else:
            self._known_plain = self.context.counters.records_out > 0

    def _call_inline(self, batch: Batch) -> Batch:
        """Returns the records that are left for the workers."""
        fn, counters, remaining = self._caller.fn, self.context.counters, iter(batch.values)
        failed_before, done = counters.failed, len(batch)
        for record in remaining:
            try:
                result = fn(record)
            except Exception as error:
                self.guard.reject(record, error)
                continue
            if result is not None and isawaitable(result):
                self._hand_over(result)
                done = last_index(batch.values, remaining)
                break
        counters.records_out += done - (counters.failed - failed_before)
        return batch.part(done)

    def _hand_over(self, begun: Any) -> None:
        """The first call that a worker takes has been made already, and must not be made twice."""
        caller = self._caller

        def resume(record: Any) -> Any:
            self._caller = caller
            return begun

        self._inline, self._caller = False, replace(caller, fn=resume)

    def _finish(self, call: Call, status: int, outcome: Any) -> None:
        # A result is of no use, and might not pickle.
        super()._finish(call, status, None if status == SUCCEEDED else outcome)
