"""When a window shows its result, and what it keeps afterwards."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from flowlet.triggers import Every, OnWatermark, Repeating, Trigger, trigger_definition

Accumulation = Literal["accumulating", "discarding", "retracting"]
ACCUMULATION_CHOICES = get_args(Accumulation)


@dataclass(frozen=True)
class Firing:
    trigger: Trigger
    lateness_ms: int
    accumulation: Accumulation

    @property
    def at_the_end(self) -> bool:
        return isinstance(self.trigger, OnWatermark)

    @property
    def early(self) -> Repeating | None:
        return self.trigger.early if isinstance(self.trigger, OnWatermark) else self.trigger

    @property
    def late(self) -> Repeating | None:
        return self.trigger.late if isinstance(self.trigger, OnWatermark) else self.trigger

    @property
    def once(self) -> bool:
        """Whether each window has one result, which makes the three accumulations the same."""
        return self.early is None and not self.lateness_ms

    @property
    def needs_event_time(self) -> bool:
        return any(isinstance(part, Every) and part.time == "event" for part in (self.early, self.late))

    def definition(self) -> dict[str, Any]:
        if self.once:
            return {}
        return {
            "trigger": trigger_definition(self.trigger),
            "lateness_ms": self.lateness_ms,
            "accumulation": self.accumulation,
        }
