"""What may be a key, and the canonical bytes that place it in a key group.

Keys that are equal in Python get equal bytes, in every process and release. The encoding is part of the
stored format, and no key's bytes are a prefix of another's.
"""

import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from functools import cache, lru_cache
from math import inf
from operator import is_not
from typing import Any
from uuid import UUID
from zlib import crc32

from .errors import brief, type_name
from .record_keys import identity_of
from .records import field_names

KEY_GROUPS = 128

_ALWAYS_VALID = frozenset({type(None), bool, int, str, bytes, UUID, date})
# On each side of a Decimal's point. Every float fits, and 1e999999999 would take hours to encode.
_MOST_DIGITS = 2000
# By a body's size, the checksum of the tag and the size in front of it.
_INT_HEADS, _TEXT_HEADS = ([crc32(bytes([tag, size])) for size in range(255)] for tag in b"is")
_NO_NAN = "NaN cannot be a key, because it does not equal itself: map it to None"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def _sized(tag: bytes, body: bytes) -> bytes:
    size = len(body)
    return b"%b%c%b" % (tag, size, body) if size < 255 else b"%b\xff%b%b" % (tag, size.to_bytes(8), body)


def _integer(tag: bytes, number: int) -> bytes:
    return _sized(tag, number.to_bytes(number.bit_length() // 8 + 1, signed=True))


def _encode_datetime(key: datetime) -> bytes:
    if key.utcoffset() is None:
        raise ValueError(f"the naive datetime {key} cannot be a key: give it a tzinfo")
    # Where the clocks change, Python takes both readings of a local time as equal, and neither as equal to UTC.
    first, second = key.replace(fold=0), key.replace(fold=1)
    return _integer(b"t" if first.utcoffset() == second.utcoffset() else b"T", (first - _EPOCH) // _MICROSECOND)


def _encode_exact(key: Decimal | Fraction) -> bytes:
    """As the equal int or float, if there is one."""
    if isinstance(key, Decimal):
        if key.is_nan():
            raise ValueError(_NO_NAN)
        if key.is_infinite() or not key:
            return encode_key(float(key))
        if key.adjusted() >= _MOST_DIGITS or -int(key.as_tuple().exponent) > _MOST_DIGITS:
            raise ValueError(
                f"{brief(key)} cannot be a key, because it has more than {_MOST_DIGITS:,} digits before or after "
                "its point: use its text"
            )
    numerator, denominator = key.as_integer_ratio()
    if denominator == 1:
        return _integer(b"i", numerator)
    with suppress(OverflowError):
        if (nearest := numerator / denominator).as_integer_ratio() == (numerator, denominator):
            return encode_key(nearest)
    return _integer(b"r", numerator) + _integer(b"", denominator)


def _from_numpy(key: Any) -> Any:
    """The equal built-in number for one of NumPy's, and any other key as it is."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(key, numpy.generic) or key.dtype.kind not in "biuf":
        return key
    if not isinstance(number := key.item(), numpy.generic):
        return number
    nearest = float(number)  # A long double.
    return Fraction(*number.as_integer_ratio()) if numpy.isfinite(number) and nearest != number else nearest


@lru_cache(1024)
def _plan_of_record(cls: Any) -> tuple[bytes, list[tuple[str, bytes]]] | None:
    """The bytes of the class's name, and of each field's. They are sorted, since fields may be reordered."""
    if field_names(cls) is None:
        return None
    name, fields = identity_of(cls)
    return _sized(b"c", name.encode()), [(field, encode_key(field)) for field in sorted(fields)]


def checked_key(key: Any) -> Any:
    """The key to use for this value. NumPy's numbers become Python's, since a Decimal fails to compare with them."""
    if type(key) in _ALWAYS_VALID:
        return key
    if not isinstance(key, tuple):
        key = _from_numpy(key)
        encode_key(key)
    elif any(map(is_not, parts := list(map(checked_key, key)), key)):
        key = tuple.__new__(type(key), parts)
    hash(key)
    return key


def encode_key(key: object) -> bytes:
    """Raises TypeError or ValueError for a value that cannot be a key."""
    if isinstance(key, str):
        return _sized(b"s", key.encode("utf-8", "surrogatepass"))
    if isinstance(key, int):
        return _integer(b"i", key)
    if isinstance(key, tuple):
        return b"(%b)" % b"".join(map(encode_key, key))
    if key is None:
        return b"n"
    if isinstance(key, float):
        if key != key:
            raise ValueError(_NO_NAN)
        return _integer(b"i", int(key)) if key.is_integer() else b"f" + struct.pack(">d", key)
    if isinstance(key, bytes):
        return _sized(b"b", key)
    if isinstance(key, UUID):
        return b"u" + key.bytes
    if isinstance(key, datetime):
        return _encode_datetime(key)
    if isinstance(key, date):
        return _integer(b"d", key.toordinal())
    if isinstance(key, Enum):
        # A Flag may have no name, or one that depends on the order of its class's members.
        member = key.value if isinstance(key, Flag) else key.name
        return _sized(b"e", f"{type(key).__qualname__}.{member}".encode())
    if isinstance(key, Decimal | Fraction):
        return _encode_exact(key)
    if (number := _from_numpy(key)) is not key:
        return encode_key(number)
    if (plan := _plan_of_record(key.__class__)) is not None:
        # Leaving None out lets the class gain a field with that default, and keep its keys.
        parts = [name + encode_key(part) for field, name in plan[1] if (part := getattr(key, field)) is not None]
        return b"%b%b)" % (plan[0], b"".join(parts))
    raise TypeError(
        f"{brief(key)}, of type {type_name(key)}, cannot be a key: use None, a bool, int, float, Decimal, Fraction, "
        "str, bytes, UUID, date, aware datetime, enum member, or a tuple or a frozen record of these"
    )


def whole_number(key: object) -> int | None:
    """The int that a valid key equals, if there is one."""
    if isinstance(key, int | float | Decimal | Fraction) and key not in (inf, -inf) and key == int(key):
        return int(key)
    return None


def all_ints(column: Sequence[Any]) -> bool:
    """Whether a column holds only ints, in a fifth of the time that a look at each type takes."""
    try:
        return type(column[0]) is int and type(sum(column)) is int
    except Exception:
        return False


def plainly_valid(keys: Sequence[Any]) -> bool:
    """A quick test of a whole column. False means that each key needs a closer look."""
    if not keys or all_ints(keys):
        return True
    kinds = set(map(type, keys))
    if kinds == {tuple}:
        return plainly_valid([part for key in keys for part in key])
    return kinds <= _ALWAYS_VALID


def group_of_encoded(encoded: bytes) -> int:
    return crc32(encoded) % KEY_GROUPS


def key_group(key: object) -> int:
    return group_of_encoded(encode_key(key))


def plain_key_groups(keys: Sequence[Any]) -> bytes | None:
    """Of a column of ints, or of short texts, in a third of the time that `key_group` takes. None for any other."""
    with suppress(IndexError, UnicodeEncodeError):
        if all_ints(keys):
            with suppress(OverflowError):
                return _groups_of_unsigned(keys)
            bodies = [key.to_bytes(key.bit_length() // 8 + 1, signed=True) for key in keys]
            return _groups_of_bodies(bodies, _INT_HEADS)
        if set(map(type, keys)) == {str}:
            return _groups_of_bodies(map(str.encode, keys), _TEXT_HEADS)
    return None


def _groups_of_bodies(bodies: Iterable[bytes], heads: list[int]) -> bytes:
    return bytes([crc32(body, heads[len(body)]) % KEY_GROUPS for body in bodies])


@cache
def _checksum_tables() -> tuple[bytes, list[bytes]]:
    """A checksum is linear: that of as many zeros, XOR a term for each byte that depends on its distance from the end.

    The first table is by a key's bit length, and the others are in the order of its bytes in memory.
    """
    zeros = bytes(crc32(bytes(bits // 8 + 1), _INT_HEADS[bits // 8 + 1]) % KEY_GROUPS for bits in range(256))
    terms = [
        bytes((crc32(bytes([byte]) + bytes(at)) ^ crc32(bytes(at + 1))) % KEY_GROUPS for byte in range(256))
        for at in range(8)
    ]
    return zeros, terms if sys.byteorder == "little" else terms[::-1]


def _groups_of_unsigned(keys: Sequence[int]) -> bytes:
    """One byte of all keys at a time, which is four times as fast again."""
    packed = array("Q", keys).tobytes()
    zeros, terms_by_place = _checksum_tables()
    groups = int.from_bytes(bytes(map(int.bit_length, keys)).translate(zeros))
    for at, terms in enumerate(terms_by_place):
        groups ^= int.from_bytes(packed[at::8].translate(terms))
    return groups.to_bytes(len(keys))


def worker_of_group(group: int, workers: int) -> int:
    """In turn. A range would give one worker all keys that differ only in their last digit, whose groups lie close."""
    return group % workers


def subtask_of_group(group: int, parallelism: int) -> int:
    return group * parallelism // KEY_GROUPS


def groups_of_subtask(subtask: int, parallelism: int) -> range:
    return range(-(-subtask * KEY_GROUPS // parallelism), -(-(subtask + 1) * KEY_GROUPS // parallelism))
