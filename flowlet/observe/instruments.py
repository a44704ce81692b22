"""Users' own metrics."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["counter", "gauge", "histogram", "meter"]


@dataclass(frozen=True, slots=True)
class UserMetric:
    """One of the user's metrics, with one set of label values."""

    name: str
    kind: Kind
    help: str
    labels: dict[str, str]
    value: float
    """A counter's or meter's total, a gauge's value, or the sum of what a histogram has observed."""
    buckets: tuple[tuple[float, int], ...] = ()
    """A histogram's upper bounds, each with how many values were at most that. The last is infinity."""
    rate: float | None = None
    """A meter's events a second, over the last minute."""
