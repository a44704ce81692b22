"""A step's `on_error`. It costs nothing until something fails, and never runs user code twice."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from operator import length_hint
from typing import Any, Literal, TypeVar, get_args

from flowlet.core.batch import Batch
from flowlet.core.counters import Counters
from flowlet.core.errors import FlowError, StateError, StepError, brief
from flowlet.core.keys import checked_key, plainly_valid
from flowlet.core.log import Log
from flowlet.core.rejects import Rejects
from flowlet.core.results import ErrorInfo, Failure, describe_error
from flowlet.core.selectors import Selector
from flowlet.core.typevars import R

from .outputs import DEAD_LETTERS, Outputs

B = TypeVar("B", bound=Batch)

OnError = Literal["fail", "skip", "dead_letter"]
ON_ERROR_CHOICES = get_args(OnError)


class Misuse(FlowError):
    """A mistake in the program, not in a record. It fails the job whatever `on_error` says."""


class _Hidden:
    def __repr__(self) -> str:
        return "a record"


_HIDDEN = _Hidden()


def last_index(column: Sized, remaining: Iterator[Any]) -> int:
    """Where a loop over a list was when it failed, so that the loop need not count."""
    return len(column) - length_hint(remaining) - 1


@dataclass(eq=False)
class Guard:
    step: str
    on_error: OnError
    _outputs: Outputs
    _counters: Counters
    _rejects: Rejects
    _log: Log
    _log_records: bool = True

    def reject(self, record: Any, error: Exception) -> None:
        """Fails the job, or returns when the record has been skipped or sent to the dead letters."""
        if isinstance(error, StateError):  # The store is at fault, and the record must not be given up.
            raise error
        if isinstance(error, Misuse):
            raise StepError(self.step, error, record, quoted=self._log_records) from error
        if self.on_error == "fail":
            self._counters.failed += 1
            raise StepError(self.step, error, record, quoted=self._log_records) from error
        if self.on_error == "dead_letter" or not self._counters.failed or self._rejects.wanted:
            self.set_aside(record, describe_error(error))
        else:
            self._counters.failed += 1

    def reject_all(self, records: list[Any], error: Exception) -> None:
        """For a call that took many records. The job's failure names them as one list."""
        if self.on_error == "fail":
            self.reject(records, error)
        described = describe_error(error)
        for record in records:
            self.set_aside(record, described)

    def set_aside(self, record: Any, error: ErrorInfo) -> None:
        # An error's message often quotes the record, and its traceback repeats the message.
        shown, told = (record, error) if self._log_records else (_HIDDEN, ErrorInfo(error.type, "(not shown)", ""))
        if not self._counters.failed:
            fate = "skipped" if self.on_error == "skip" else "sent to the dead letters"
            message = "%s was %s: %s: %s. Further failures are counted, not logged"
            self._log.warning(message, brief(shown), fate, told.type, told.message)
        self._counters.failed += 1
        if self._rejects.wanted:
            self._rejects.add(self.step, shown, told, self.on_error == "dead_letter")
        if self.on_error == "dead_letter":
            self._counters.dead_lettered += 1
            self._outputs.emit(Batch([Failure(self.step, record, error)]), DEAD_LETTERS)

    def apply(self, fn: Callable[[Any], Any], batch: Batch, column: list[Any] | None = None) -> tuple[Batch, list[Any]]:
        """The records that did not fail, and `fn` of each, or of its entry in `column`."""
        column = batch.values if column is None else column
        results: list[Any] = []
        failed: list[int] = []
        remaining = iter(column)
        while True:
            try:
                # Not map(): it would take a StopIteration from `fn` for the end of the batch.
                if self.on_error == "fail":  # A comprehension is quicker, but a failure loses its results so far.
                    return batch, [fn(item) for item in remaining]
                for item in remaining:
                    results.append(fn(item))
                return batch.without(failed), results
            except Exception as error:
                failed.append(last_index(column, remaining))
                self.reject(batch.values[failed[-1]], error)

    def halving(self, fn: Callable[[B], R], batch: B) -> Iterator[R]:
        """`fn` of the whole batch. If that fails, `fn` of each half, down to the records that are given up."""
        parts = [batch]
        while parts:
            try:
                result = fn(part := parts.pop())
            except Exception as error:
                if len(part) == 1 or isinstance(error, Misuse):
                    self.reject(part.part(0, 1).rows().values[0], error)
                else:
                    parts += part.part(len(part) // 2), part.part(0, len(part) // 2)
            else:
                yield result

    def select(self, selector: Selector, batch: Batch) -> tuple[Batch, list[Any]]:
        column = selector.whole_column(batch.values)
        return self.apply(selector.get, batch) if column is None else (batch, column)

    def select_keys(
        self, selector: Selector, batch: Batch, as_key: Callable[[Any], Any] = checked_key
    ) -> tuple[Batch, list[Any]]:
        """As `select`, and it also gives up a record whose value cannot be a key."""
        batch, keys = self.select(selector, batch)
        return (batch, keys) if plainly_valid(keys) else self.apply(as_key, batch, keys)
