"""How long a piece of state lives."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

from .errors import FlowError, brief
from .options import require_choice
from .times import Duration, to_ms


@dataclass(frozen=True, slots=True)
class TTL:
    """A value, a list's item or a map's entry is gone `duration` after it was last refreshed."""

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
