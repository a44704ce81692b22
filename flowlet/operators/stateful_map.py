"""One value of state for each key, passed through the user's function."""

from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.errors import brief
from flowlet.core.frames import refuse_frame
from flowlet.core.ttl import Lifetime
from flowlet.state.table import StateTable
from flowlet.state.timers import NEVER

from .base import Context, Operator
from .guard import last_index
from .key_by import keys_of
from .process.aliasing import require_copies
from .process.handles import Value
from .process.key_context import DEADLINES, KeyContext
from .process.sweeper import Sweeper

Fn = Callable[[Any, Any], tuple[Any, Any]]

_TABLE = "state"


def stateful_map_operator(context: Context, fn: Fn, ttl: Lifetime | None, flat: bool) -> Operator:
    """Deadlines outlast the ttl that gave them, so a step that ever had one keeps looking for them."""
    if ttl is None and all(name != DEADLINES for name, _ in context.state.scope.catalog.tables):
        return StatefulMap(context, fn, flat)
    return ExpiringStatefulMap(context, fn, flat, ttl)


class StatefulMap(Operator):
    """If it is `flat`, each result of the function is any number of outputs."""

    def __init__(self, context: Context, fn: Fn, flat: bool) -> None:
        super().__init__(context)
        fn = _expanding(fn) if flat else fn
        self._fn = _checked(fn) if context.strict else fn
        self._flat = flat
        self._table = context.state.table(_TABLE, StateTable)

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
        self._emit(batch.without(failed), results)

    def _emit(self, batch: Batch, results: list[Any]) -> None:
        if self._flat:
            batch = batch.pick([index for index, outputs in enumerate(results) for _ in outputs])
            results = list(chain.from_iterable(results))
        self.outputs.emit(batch.with_values(results))


class ExpiringStatefulMap(StatefulMap):
    def __init__(self, context: Context, fn: Fn, flat: bool, ttl: Lifetime | None) -> None:
        super().__init__(context, fn, flat)
        self._ttl = ttl
        self._key_context = KeyContext(context.state.table)
        self._state = Value(self._key_context, _TABLE, ttl, self._table)
        self._sweeper = Sweeper(context.state)
        self._sweeper.handles[_TABLE] = Value(self._sweeper.key_context, _TABLE, None, self._table)

    def next_due(self) -> int:
        return self._key_context.expiries[True].next_ms

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._review()

    def process(self, batch: Batch, port: int) -> None:
        key_context, stored, keys = self._key_context, self._state, keys_of(batch)
        key_context.start(self.context.clock.now_ms())
        if self._ttl is None and not key_context.expiring:
            super().process(batch, port)
            return
        self._table.load(keys)
        key_context.deadlines.load((key, (_TABLE, None)) for key in keys)
        results: list[Any] = []
        failed: list[int] = []
        columns = zip(batch.values, keys, batch.timestamps or repeat(None), batch.watermarks or repeat(self.watermark))
        for value, key_context.key, key_context.timestamp_ms, key_context.position_ms in columns:
            try:
                state, result = self._fn(stored.get(), value)
            except Exception as error:
                failed.append(len(results) + len(failed))
                self.guard.reject(value, _explained(error))
                continue
            if state is None:
                stored.clear()
            else:
                stored.set(state)
            results.append(result)
        self._emit(batch.without(failed), results)
        self._review()

    def advance(self, watermark: int, limit: int) -> bool:
        super().advance(watermark, limit)
        self._review()
        return True

    def work(self, limit: int) -> None:
        self._sweeper.sweep(self.context.clock.now_ms(), self.watermark, limit)
        self._review()

    def _review(self) -> None:
        self.has_work = self._sweeper.next_ms(in_event_time=True) <= self.watermark
        at_ms = self._sweeper.next_ms(in_event_time=False)
        self.alarm_ms = None if at_ms == NEVER else at_ms


def _expanding(fn: Fn) -> Fn:
    """Takes the outputs at once, so that a generator fails before the state is set, and a later call changes none."""
    iterables: set[type] = {list, tuple}

    def expanding(state: Any, record: Any) -> tuple[Any, Any]:
        returned = fn(state, record)
        try:
            state, outputs = returned
        except (TypeError, ValueError):
            raise _not_flat(returned) from None
        if type(outputs) not in iterables:
            refuse_frame(outputs, "stateful_flat_map", "return {} as the outputs")
            if not (isinstance(outputs, Iterable) or hasattr(outputs, "__getitem__")):
                raise _not_flat(returned)
            iterables.add(type(outputs))
        return state, tuple(outputs)

    return expanding


def _not_flat(returned: Any) -> TypeError:
    return TypeError(
        f"stateful_flat_map's function must return (new state, outputs), not {brief(returned)}: "
        "the outputs are a list or another iterable, and [] is none"
    )


def _checked(fn: Fn) -> Fn:
    def checked(state: Any, record: Any) -> tuple[Any, Any]:
        returned = fn(state, record)
        if isinstance(returned, tuple | list) and len(returned) == 2:
            require_copies([returned[1]], [returned[0]], record)
        return returned

    return checked


def _explained(error: Exception) -> Exception:
    """An error in taking the function's result apart has no frame of the user's to explain it."""
    raised_here = error.__traceback__ is not None and error.__traceback__.tb_next is None
    if raised_here and "unpack" in str(error):
        return TypeError(f"stateful_map's function must return (new state, output): {brief(error)}")
    return error
