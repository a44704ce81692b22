"""What a `process` function is, and what it is given."""

from collections.abc import Awaitable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, overload

from .errors import FlowError, brief
from .times import Duration
from .ttl import TTL
from .typevars import D, K, K_co, K_contra, T, T_contra, U_co, U_contra, V


class SideOutput(Generic[T]):
    """Names a further output: `ctx.emit(value, to=side)` writes it, and `processed.side_output(side)` reads it."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise FlowError(f"a SideOutput's name must be a string that is not empty, not {brief(name)}")
        self.name = name

    def __repr__(self) -> str:
        return f"SideOutput({self.name!r})"


@dataclass(slots=True)
class Timer:
    """A timer that has fallen due."""

    key: Any
    at_ms: int
    time: Literal["event", "processing"]
    tag: Any


# Checkpoints pickle one that is in state or in a dead letter, so it goes by its public name.
Timer.__module__ = "flowlet"


class ValueState(Protocol[T]):
    """One value for the present key."""

    @overload
    def get(self) -> T | None: ...
    @overload
    def get(self, default: D) -> T | D:
        """The value, or `default`. Changing it in place changes the state."""

    def set(self, value: T) -> None: ...

    def clear(self) -> None: ...


class ListState(Protocol[T]):
    """A list for the present key. It grows at the end and shrinks at the front."""

    def append(self, item: T) -> None: ...

    def extend(self, items: Iterable[T]) -> None: ...

    def popleft(self) -> T: ...

    def clear(self) -> None: ...

    def __getitem__(self, index: int) -> T: ...

    def __iter__(self) -> Iterator[T]: ...

    def __len__(self) -> int: ...


class ProcessContext(Protocol[K_co, U_contra]):
    """The `ctx` of one call, by the types of its key and its output. It is valid until that call returns.

    A checkpoint writes only the entries of a map, and the chunks of 32 items of a list, that were touched. Reading a
    mutable object counts as touching it, so changes in place are saved. A map keeps the order of insertion. A loop
    over a list or map sees the items or keys that it began with, so it may change them. It reads only as far as it
    goes, so `len`, `popitem` and a loop that breaks early are cheap however large the state is, once a map's first
    loop has put its keys in order.

    `type` cannot name a union, so annotate the variable: `last: ValueState[int | str] = ctx.value("last")`.
    """

    @property
    def key(self) -> K_co:
        """The key of the record or timer."""

    @property
    def timestamp_ms(self) -> int | None:
        """The event time of the record or timer, which its output gets too. None on a stream without time."""

    @property
    def watermark_ms(self) -> int:
        """The watermark just before this call: -2**62 before the first, and 2**62 once the input has ended."""

    @property
    def broadcast(self) -> Mapping[Any, Any]:
        """What `on_broadcast` has stored. Neither it nor its values may be changed here."""

    @overload
    def emit(self, value: U_contra, to: None = None) -> None: ...
    @overload
    def emit(self, value: T, to: SideOutput[T]) -> None:
        """Emits a record, to the main output or to a side output."""

    @overload
    def value(self, name: str, ttl: TTL | Duration | None = None) -> ValueState[Any]: ...
    @overload
    def value(self, name: str, ttl: TTL | Duration | None = None, *, type: type[T]) -> ValueState[T]: ...
    def value(self, name: str, ttl: TTL | Duration | None = None, *, type: Any = None) -> Any:
        """The present key's value of this name. `type` is only for type checkers, here and in `list` and `map`."""

    @overload
    def list(self, name: str, ttl: TTL | Duration | None = None) -> ListState[Any]: ...
    @overload
    def list(self, name: str, ttl: TTL | Duration | None = None, *, type: type[T]) -> ListState[T]: ...
    def list(self, name: str, ttl: TTL | Duration | None = None, *, type: Any = None) -> Any:
        """`type` is that of its items. With a `ttl`, each item expires by itself."""

    @overload
    def map(self, name: str, ttl: TTL | Duration | None = None) -> MutableMapping[Any, Any]: ...
    @overload
    def map(
        self, name: str, ttl: TTL | Duration | None = None, *, type: tuple[type[K], type[V]]
    ) -> MutableMapping[K, V]: ...
    def map(self, name: str, ttl: TTL | Duration | None = None, *, type: Any = None) -> Any:
        """Its keys are of the kinds that `key_by` takes. With a `ttl`, each entry expires by itself.

        `type` is that of its keys and that of its values, such as `(str, int)`.
        """

    def set_timer(
        self,
        at_ms: int | None = None,
        *,
        after: Duration | None = None,
        time: Literal["event", "processing"] = "event",
        tag: object = None,
    ) -> None:
        """Setting a tag again moves its timer. Without a tag, a key has one timer for each distinct time.

        `after` counts from `timestamp_ms`, or from now in processing time. A tag is any valid key, and can move its
        timer to the other kind of time. A timer without one cannot be cancelled.

        An event-time timer fires before any later record, or right after this call if it is in the past. One key's
        timers for one time fire in the order in which they were set. A timer that always sets another for its own time
        never ends. In its call `timestamp_ms` is `at_ms`, and so is `watermark_ms` unless it was set in the past. In a
        processing-time timer, `timestamp_ms` is that of the call that set it, or the watermark if that is later.

        At the end of the input and at `stop(drain=True)` all timers fire, those in event time first, and see a
        `watermark_ms` of 2**62. Timers that they set are ignored with one warning.
        """

    def cancel_timer(self, tag: object) -> None:
        """Does nothing if the key has no such timer."""


class ProcessFunction(Protocol[K_contra, T_contra, U_co]):
    """It may also have `on_timer(timer, ctx)`, and after `connect` has `on_other` or `on_broadcast`."""

    def on_record(self, record: T_contra, ctx: ProcessContext[K_contra, U_co], /) -> Awaitable[None] | None: ...
