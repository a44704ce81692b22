"""The latest records that a step gave up, as text of a bounded size."""

from collections import deque
from dataclasses import dataclass

from .clock import Clock
from .errors import brief
from .results import ErrorInfo

KEPT_REJECTS = 20
_LONGEST_TEXT = 1000
_LONGEST_TRACEBACK = 8000


@dataclass(frozen=True, slots=True)
class Reject:
    """A record that was skipped or sent to the dead letters."""

    time_ms: int
    step: str
    record: str
    """Its repr, shortened."""
    error: ErrorInfo
    dead_lettered: bool


class Rejects:
    """One step's. It turns over at most once a second, so a flood of failures is not slowed by its own record."""

    def __init__(self, clock: Clock) -> None:
        self.kept: deque[Reject] = deque(maxlen=KEPT_REJECTS)
        self._clock = clock

    @property
    def wanted(self) -> bool:
        return len(self.kept) < KEPT_REJECTS or abs(self._clock.now_ms() - self.kept[0].time_ms) >= 1000

    def add(self, step: str, record: object, error: ErrorInfo, dead_lettered: bool) -> None:
        text = shorten(brief(record))
        self.kept.append(Reject(self._clock.now_ms(), step, text, shorten_error(error), dead_lettered))


def shorten(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def shorten_error(error: ErrorInfo) -> ErrorInfo:
    return ErrorInfo(error.type, shorten(error.message), shorten(error.traceback, _LONGEST_TRACEBACK))
