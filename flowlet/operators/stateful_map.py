"""One value of state for each key, passed through the user's function."""

from collections.abc import Callable
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.errors import brief
from flowlet.state.table import StateTable

from .base import Context, Operator
from .guard import last_index
from .key_by import keys_of


class StatefulMap(Operator):
    def __init__(self, context: Context, fn: Callable[[Any, Any], tuple[Any, Any]]) -> None:
        super().__init__(context)
        self._fn = fn
        self._table = context.state.table("state", StateTable)

    def process(self, batch: Batch, port: int) -> None:
        fn, table, keys = self._fn, self._table, keys_of(batch)
        table.load(keys)
        changed, recent, older = table.changed, table.changed.get, table.saved.get
        results: list[Any] = []
        failed: list[int] = []
        remaining_keys = iter(keys)
        remaining = zip(remaining_keys, batch.values)
        while True:
            try:
                for key, value in remaining:
                    state = recent(key)
                    if state is None:
                        state = older(key)
                    state, result = fn(state, value)
                    if state is None:
                        table.delete(key)
                    else:
                        changed[key] = state
                    results.append(result)
                break
            except Exception as error:
                table.get(key)  # The function may have changed its state in place before it failed.
                failed.append(last_index(keys, remaining_keys))
                self.guard.reject(value, _explained(error))
        self.outputs.emit(batch.without(failed).with_values(results))


def _explained(error: Exception) -> Exception:
    """An error in taking the function's result apart has no frame of the user's to explain it."""
    raised_here = error.__traceback__ is not None and error.__traceback__.tb_next is None
    if raised_here and "unpack" in str(error):
        return TypeError(f"stateful_map's function must return (new state, output): {brief(error)}")
    return error
