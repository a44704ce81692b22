"""Triggers: when a window shows its result."""

from typing import Any, Literal, final

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_choice, require_count
from flowlet.core.times import Duration, to_ms

__all__ = ["Count", "Every", "OnWatermark"]


@final
class Count:
    """Fires each time the window has `n` records that it has not shown."""

    def __init__(self, n: int) -> None:
        self.n = n


@final
class Every:
    """Fires at each multiple of `duration` since the epoch, if the window has records that it has not shown."""

    def __init__(self, duration: Duration, time: Literal["event", "processing"] = "processing") -> None:
        self.duration_ms = to_ms(duration, "triggers.Every's duration", signed=True)
        self.time = time


Repeating = Count | Every

_EACH_RECORD = Count(1)


@final
class OnWatermark:
    """Fires when the watermark reaches the window's end, by `early` before that, and by `late` after."""

    def __init__(self, early: Repeating | None = None, late: Repeating | None = _EACH_RECORD) -> None:
        self.early = early
        self.late = late


Trigger = OnWatermark | Repeating


def check_trigger(trigger: Trigger) -> None:
    match trigger:
        case Count():
            require_count(trigger.n, "triggers.Count's n")
        case Every(duration_ms=ms):
            require_choice(trigger.time, "triggers.Every's time", ("event", "processing"))
            if ms < 1:
                raise FlowError(f"triggers.Every's duration is {ms} ms: make it at least one millisecond")
        case OnWatermark():
            for name, part in (("early", trigger.early), ("late", trigger.late)):
                if isinstance(part, Repeating):
                    check_trigger(part)
                elif part is not None:
                    choices = "triggers.Count(n), triggers.Every(duration) or None"
                    raise FlowError(f"{name} must be {choices}, not {brief(part)}")


def trigger_definition(trigger: Trigger | None) -> Any:
    if isinstance(trigger, OnWatermark):
        return {"early": trigger_definition(trigger.early), "late": trigger_definition(trigger.late)}
    return f"Every in {trigger.time} time" if isinstance(trigger, Every) else trigger and "Count"
