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
        self._n = n

    def _check(self) -> None:
        require_count(self._n, "triggers.Count's n")

    def _definition(self) -> Any:
        return "Count"


@final
class Every:
    """Fires at each multiple of `duration` since the epoch, if the window has records that it has not shown."""

    def __init__(self, duration: Duration, time: Literal["event", "processing"] = "processing") -> None:
        self._duration_ms = to_ms(duration, "triggers.Every's duration", signed=True)
        self._time = time

    def _check(self) -> None:
        require_choice(self._time, "triggers.Every's time", ("event", "processing"))
        if self._duration_ms < 1:
            raise FlowError(f"triggers.Every's duration is {self._duration_ms} ms: make it at least one millisecond")

    def _definition(self) -> Any:
        return f"Every in {self._time} time"


Repeating = Count | Every

_EACH_RECORD = Count(1)


@final
class OnWatermark:
    """Fires when the watermark reaches the window's end, by `early` before that, and by `late` after."""

    def __init__(self, early: Repeating | None = None, late: Repeating | None = _EACH_RECORD) -> None:
        self._early = early
        self._late = late

    def _check(self) -> None:
        for name, part in (("early", self._early), ("late", self._late)):
            if not isinstance(part, Repeating | None):
                raise FlowError(
                    f"{name} must be triggers.Count(n), triggers.Every(duration) or None, not {brief(part)}"
                )
            if part is not None:
                part._check()

    def _definition(self) -> Any:
        return {"early": self._early and self._early._definition(), "late": self._late and self._late._definition()}


Trigger = OnWatermark | Repeating
