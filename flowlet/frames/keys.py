"""The keys of a frame, and the receivers that they choose."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import polars as pl

from flowlet.core.frame import Frame, to_list

_ALWAYS_VALID = (pl.String, pl.Categorical, pl.Enum, pl.Binary, pl.Boolean)


def all_valid(keys: pl.Series) -> bool:
    return keys.dtype.is_integer() or keys.dtype in _ALWAYS_VALID


def owners_of(frame: Frame, owner: Callable[[Any], int]) -> pl.Series:
    """Asks once for each distinct key."""
    if isinstance(frame.keys, list):
        return pl.Series([owner(key) for key in frame.keys])
    if frame.keys is None or frame.keys.null_count() == len(frame):
        return pl.Series([owner(None)]).new_from_index(0, len(frame))
    distinct = frame.keys.unique()
    owners: pl.Series = frame.keys.replace_strict(distinct, pl.Series([owner(key) for key in to_list(distinct)]))
    return owners


def dealt(frame: Frame, targets: Sequence[int] | pl.Series, width: int) -> Iterator[Frame]:
    column = pl.Series(targets)
    return (frame.select(column == target) for target in range(width))
