"""How long a piece of state lives."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

from .errors import FlowError, brief
from .options import require_choice
from .times import Duration, to_ms


@dataclass(frozen=True, slots=True)
class TTL:
    """A value, a list's item or a map's entry is gone `duration` after it was last refreshed.

    Expired state is invisible at once, and is swept even if its key never comes again. A change in place is not a
    write, but a call of `stateful_map` is. Reading from a list with `refresh="read"` renews all its items, and an item
    lives at least as long as the one before it. In event time a deadline counts from the watermark if that is later
    than the record, and never moves back until the state is cleared.

    Adding, changing or removing a TTL keeps stored state. Each piece keeps its deadline until it is refreshed, so
    state from before the TTL stays until it is written again. A write without a TTL removes the deadline. A shorter TTL
    brings a deadline forward in processing time, but not in event time.
    """

    duration: Duration
    _: KW_ONLY
    time: Literal["processing", "event"] = "processing"
    """In event time it counts from the latest timestamp that has refreshed it, until the watermark gets there."""
    refresh: Literal["write", "read", "never"] = "write"
    """With "read", reads and writes both start it anew. With "never" it counts from the first write."""
    _ms: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_choice(self.time, "a TTL's time", ("processing", "event"))
        require_choice(self.refresh, "a TTL's refresh", ("write", "read", "never"))
        object.__setattr__(self, "_ms", to_ms(self.duration, "ttl"))
        if self._ms < 1:
            raise FlowError(f"ttl must be at least 1 ms, not {brief(self.duration)}: None keeps state for ever")


class Lifetime(NamedTuple):
    """A TTL as the engine reads it."""

    ms: int
    time: str
    refresh: str


def lifetime_of(given: TTL | Duration | None) -> Lifetime | None:
    ttl = given if given is None or isinstance(given, TTL) else TTL(given)
    return None if ttl is None else Lifetime(ttl._ms, ttl.time, ttl.refresh)
