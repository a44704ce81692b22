"""Counts of different values: an exact one, and one by Apache DataSketches' CPC sketch."""

from collections.abc import Callable
from hashlib import blake2b
from importlib import import_module
from typing import Any, final

from flowlet.core.errors import brief
from flowlet.core.extras import needs_extra
from flowlet.core.keys import encode_key
from flowlet.core.selectors import Field
from flowlet.core.typevars import T

from .base import Aggregator, Deferred, OfValues
from .nan import without_nan
from .tally import Tally, Tallying

# A dict would tell NaNs apart by identity. This stands for all of them, and is still itself after a checkpoint.
_NAN = ...

# Stored sketches depend on these, and on `_token_of`.
_LOG_ROWS = 12
_LONGEST_TEXT = 40
_NAN_KEY = b"\0flowlet NaN"

# A set of more would take more memory than the sketch.
_MOST_EXACT = 64

# What the library hashes.
Token = int | str


@final
class CountDistinct(Tallying[T, int]):
    """How many different records there are, or values of `fn`. They must be hashable, and all are kept.

    None counts as a value, and all NaNs count as one.
    """

    _grows_with_records = True

    def _add_value(self, accumulator: Tally, value: Any) -> Tally:
        if type(value) is not str and type(value) is not int:
            value = without_nan(value, _NAN)
            if value != value:
                raise ValueError(f"agg.CountDistinct cannot count {brief(value)}, because it does not equal itself")
        accumulator[value] = accumulator.get(value, 0) + 1
        return accumulator

    def result(self, accumulator: Tally, /) -> int:
        return len(accumulator)


class _Sketch:
    """The library's object, which can neither be pickled nor measured. It is stored as its portable bytes."""

    __slots__ = ("native",)

    def __init__(self, native: Any) -> None:
        self.native = native

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.native.serialize(),)

    def __sizeof__(self) -> int:
        """A table of its values at first, and then a byte for each row and a small table."""
        return 200 + min(8 * int(self.native.get_estimate()), 5000)


# A sketch stays in bytes until it changes.
Distinct = set[Token] | _Sketch | bytes


@final
class ApproxCountDistinct(OfValues[T, Distinct, int]):
    """About how many different records there are, or values of `fn`: within 2% nine times out of ten.

    They must be fit to be keys. None counts as a value, and all NaNs count as one. It needs the extra `sketches`.

    It is exact up to 64 values. Beyond, it keeps a CPC sketch of Apache DataSketches with 4,096 rows, whose standard
    error is 1.1% and which takes about 5 kB of memory, or 2.5 kB stored. After `group_by` it is exact and keeps every
    value, since a sketch cannot retract a row.
    """

    _defers_changes = True

    def __init__(self, fn: Field | Callable[[T], Any] | None = None) -> None:
        super().__init__(fn)
        with needs_extra("sketches", "agg.ApproxCountDistinct"):
            # Only now, because it imports NumPy.
            library = import_module("datasketches")
        self._sketch_type, self._union_type = library.cpc_sketch, library.cpc_union

    def create(self) -> Distinct:
        return set()

    def _add_value(self, accumulator: Distinct, value: Any) -> Distinct:
        return self._with_token(accumulator, _token_of(value))

    def result(self, accumulator: Distinct, /) -> int:
        if isinstance(accumulator, set):
            return len(accumulator)
        return max(_MOST_EXACT + 1, round(float(self._native(accumulator).get_estimate())))

    def merge(self, accumulator: Distinct, other: Distinct, /) -> Distinct:
        if isinstance(other, set):
            for token in other:
                accumulator = self._with_token(accumulator, token)
            return accumulator
        return self._united(accumulator, other)

    def _with_token(self, accumulator: Distinct, token: Token) -> Distinct:
        if type(accumulator) is _Sketch:
            accumulator.native.update(token)
            return accumulator
        if isinstance(accumulator, set):
            accumulator.add(token)
            return accumulator if len(accumulator) <= _MOST_EXACT else self._united(accumulator)
        return self._with_token(_Sketch(self._native(accumulator)), token)

    def _united(self, *accumulators: Distinct) -> _Sketch:
        """Every sketch comes out of a union, since only then is its estimate the same for any order of the values."""
        union = self._union_type(_LOG_ROWS)
        for each in accumulators:
            union.update(self._native(each))
        return _Sketch(union.get_result())

    def _native(self, accumulator: Distinct) -> Any:
        if isinstance(accumulator, _Sketch):
            return accumulator.native
        if isinstance(accumulator, bytes):
            return self._sketch_type.deserialize(accumulator)
        native = self._sketch_type(_LOG_ROWS)
        for token in accumulator:
            native.update(token)
        return native

    def _plan_add(self, accumulator: Distinct, record: T, time: int) -> Deferred:
        return Deferred(self._with_token, accumulator, _token_of(self._value_of(record)))

    def _plan_merge(self, accumulator: Distinct, other: Distinct) -> Deferred:
        return Deferred(self.merge, accumulator, other)

    def _retractable(self) -> Aggregator[T, Any, int]:
        """A sketch cannot forget, and a group keeps all its rows anyway."""
        return CountDistinct(self._fn)


def _token_of(value: Any) -> Token:
    """The same for values that are equal as keys. The library ignores "", and rounds a negative int to a float."""
    if type(value) is int:
        if 0 <= value < 2**63:
            return value
    elif type(value) is str and 0 < len(value) <= _LONGEST_TEXT and value.isascii():
        return value
    try:
        encoded = encode_key(without_nan(value, _NAN_KEY))
    except (TypeError, ValueError) as error:
        raise type(error)(f"agg.ApproxCountDistinct counts only what can be a key, and {error}") from None
    # A tag and a size come first. So True, 1.0 and a StrEnum's member meet the plain value that they equal.
    tag, body = encoded[:1], encoded[2:]
    if tag == b"i" and len(body) <= 8 and body[0] < 128:
        return int.from_bytes(body)
    if tag == b"s" and 0 < len(body) <= _LONGEST_TEXT and body.isascii():
        return body.decode()
    return int.from_bytes(blake2b(encoded, digest_size=8).digest()) >> 1
