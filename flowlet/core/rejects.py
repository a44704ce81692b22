"""The latest records that a step gave up, as text of a bounded size."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .clock import Clock
from .errors import brief
from .results import ErrorInfo

KEPT_REJECTS = 20
LONGEST_RECORD = 8000
_LONGEST_TEXT = 1000
_LONGEST_TRACEBACK = 8000
# In a record that is too long, so that one huge field does not hide those behind it.
_LONGEST_FIELD = 200


@dataclass(frozen=True, slots=True)
class Reject:
    """A record that was skipped or sent to the dead letters."""

    time_ms: int
    step: str
    record: str
    """Its repr."""
    shortened: bool
    """Whether that had more than LONGEST_RECORD characters."""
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
        self.kept.append(Reject(self._clock.now_ms(), step, *_spell(record), shorten_error(error), dead_lettered))


def _spell(record: object) -> tuple[str, bool]:
    """It stops at the limit, so a huge list or text costs no more than one that just fits."""

    def spelled(longest_field: int) -> str:
        text = ""
        for piece in _pieces(record, longest_field):
            if len(text := text + piece) > LONGEST_RECORD:
                break
        return text

    try:
        if len(text := spelled(LONGEST_RECORD + 1)) <= LONGEST_RECORD:
            return text, False
        text = spelled(_LONGEST_FIELD) if type(record) in (dict, list, tuple) else text
        return (text if len(text) <= LONGEST_RECORD else f"{text[: LONGEST_RECORD - 3]}..."), True
    except Exception:  # Its repr is the user's code, or it holds itself.
        return shorten(brief(record)), True


def _pieces(value: Any, longest_field: int) -> Iterator[str]:
    kind = type(value)
    if kind not in (dict, list, tuple):
        text = repr(value[:longest_field] if kind in (str, bytes) else value)
        # Masking knows a secret by its closing quote.
        yield text if len(text) <= longest_field else f"{text[:longest_field]}...{text[-1]}"
        return
    opening, closing = tuple(repr(kind()))
    yield opening
    for index, item in enumerate(value):
        yield ", " if index else ""
        yield from _pieces(item, longest_field)
        if kind is dict:
            yield ": "
            yield from _pieces(value[item], longest_field)
    yield ",)" if kind is tuple and len(value) == 1 else closing


def shorten(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def shorten_error(error: ErrorInfo) -> ErrorInfo:
    return ErrorInfo(error.type, shorten(error.message), shorten(error.traceback, _LONGEST_TRACEBACK))
