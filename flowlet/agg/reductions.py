"""What a built-in aggregator computes, in terms that a group-by over columns can follow."""

from typing import Literal, NamedTuple

from flowlet.core.selectors import Path

Kind = Literal["count", "sum", "min", "max", "mean", "fields"]


class Reduction(NamedTuple):
    kind: Kind
    path: Path = ()
    # In the order of the accumulator's.
    parts: tuple["Reduction", ...] = ()
