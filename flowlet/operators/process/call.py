"""The `ctx` that a `process` function is given."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Protocol

from flowlet.core.errors import FlowError, brief
from flowlet.core.keys import checked_key
from flowlet.core.options import require_choice
from flowlet.core.process import SideOutput
from flowlet.core.times import EARLIEST_MS, END_OF_TIME, LATEST_MS, to_ms
from flowlet.core.ttl import lifetime_of
from flowlet.operators.guard import Misuse
from flowlet.operators.outputs import MAIN, side_port

from .aliasing import require_copies
from .base import ProcessOperator, Row
from .key_context import KeyContext, Opener, needs_event_time
from .sweeper import KINDS

_MOST_NAMES = 256


class TimerBook(Protocol):
    def set(self, key: Any, tag: Any, at_ms: int, in_event_time: bool, timestamp_ms: int | None) -> None: ...

    def cancel(self, key: Any, tag: Any) -> None: ...


@lru_cache(maxsize=64, typed=True)
def _delay_ms(after: Any) -> int:
    return to_ms(after, "a timer's `after`")


class Call(KeyContext):
    def __init__(self, step: ProcessOperator, open_table: Opener, timers: TimerBook) -> None:
        super().__init__(open_table)
        self.rows: list[Row] = []
        self.ending = False
        self._step = step
        self._timers = timers
        # By name: the handle, and the ttl as it was given.
        self._values: dict[str, tuple[Any, Any]] = {}
        self._lists: dict[str, tuple[Any, Any]] = {}
        self._maps: dict[str, tuple[Any, Any]] = {}

    @property
    def watermark_ms(self) -> int:
        return END_OF_TIME if self.ending else self.position_ms

    @property
    def broadcast(self) -> Mapping[Any, Any]:
        return self._step.broadcast_view

    def emit(self, value: Any, to: SideOutput[Any] | None = None) -> None:
        self.rows.append((value, self.timestamp_ms, self.key, self.position_ms, MAIN if to is None else self._port(to)))

    def value(self, name: str, ttl: Any = None, type: Any = None) -> Any:
        known = self._values.get(name)
        return known[0] if known is not None and known[1] == ttl else self._open("value", self._values, name, ttl)

    def list(self, name: str, ttl: Any = None, type: Any = None) -> Any:
        known = self._lists.get(name)
        return known[0] if known is not None and known[1] == ttl else self._open("list", self._lists, name, ttl)

    def map(self, name: str, ttl: Any = None, type: Any = None) -> Any:
        known = self._maps.get(name)
        return known[0] if known is not None and known[1] == ttl else self._open("map", self._maps, name, ttl)

    def set_timer(self, at_ms: int | None = None, *, after: Any = None, time: str = "event", tag: Any = None) -> None:
        step, in_event_time = self._step, time == "event"
        if not (step.takes_timers and (step.function.timed if in_event_time else time == "processing")):
            self._refuse_timer(time)
        if (at_ms is None) == (after is None):
            raise Misuse("set_timer needs either at_ms= or after=")
        if self.ending:
            step.ignore_last_timer()
            return
        if at_ms is None:
            at_ms = (self.timestamp_ms or 0 if in_event_time else step.context.clock.now_ms()) + _delay_ms(after)
        if not isinstance(at_ms, int) or at_ms > LATEST_MS:
            raise FlowError(f"a timer's time must be an int of epoch milliseconds before 9999, not {brief(at_ms)}")
        if tag is not None:
            tag = checked_key(tag)
        self._timers.set(self.key, tag, at_ms if at_ms > EARLIEST_MS else EARLIEST_MS, in_event_time, self.timestamp_ms)

    def cancel_timer(self, tag: Any) -> None:
        if tag is None:
            raise Misuse("cancel_timer needs a tag: give the timer one with set_timer(..., tag=)")
        self._timers.cancel(self.key, checked_key(tag))

    def check_output(self, since: int, record: Any) -> None:
        if rows := self.rows[since:]:
            handles = [handle for known in (self._values, self._maps) for handle, _ in known.values()]
            require_copies([row[0] for row in rows], [each for handle in handles for each in handle._stored()], record)

    def _port(self, side: SideOutput[Any]) -> str:
        if not isinstance(side, SideOutput):
            raise Misuse(f"emit's `to` must be a SideOutput, not {brief(side)}")
        if not self._step.outputs.consumed(port := side_port(side.name)) and not self._step.context.preview:
            raise Misuse(
                f"it emitted to {side!r}, which nothing consumes: call .side_output(...) on the result of process, "
                "and add a sink"
            )
        return port

    def _open(self, kind: str, known: dict[str, tuple[Any, Any]], name: str, given: Any) -> Any:
        step = self._step
        if not step.owns_keys:
            raise _needs_keys("state")
        if not isinstance(name, str):
            raise Misuse(f"the name of a {kind} must be a string, not {brief(name)}")
        ttl, full_name = lifetime_of(given), f"{kind} {name}"
        if ttl is not None and ttl.time == "event" and not step.function.timed:
            raise needs_event_time("a TTL")
        if full_name not in step.state_names:
            if len(step.state_names) == _MOST_NAMES:
                raise Misuse(f"a step can have {_MOST_NAMES} names of state: keep what varies in the keys of a ctx.map")
            step.state_names.add(full_name)
        handle = KINDS[kind](self, full_name, ttl)
        known[name] = (handle, given)
        return handle

    def _refuse_timer(self, time: str) -> None:
        require_choice(time, "a timer's time", ("event", "processing"))
        if self._step.function.on_timer is None:
            raise Misuse("it set a timer, but has no method on_timer(timer, ctx)")
        raise needs_event_time("a timer") if self._step.owns_keys else _needs_keys("a timer")


def _needs_keys(what: str) -> Misuse:
    return Misuse(f"{what} in a parallel step needs keys: call key_by before connect, or use parallelism=1")
