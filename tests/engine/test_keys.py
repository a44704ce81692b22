from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from fractions import Fraction
from itertools import combinations
from random import Random
from typing import NamedTuple
from uuid import UUID

import numpy
import pytest

from flowlet import StepError
from flowlet.core.keys import KEY_GROUPS, encode_key, groups_of_subtask, key_group, plain_key_groups, subtask_of_group

from .flows import through

Colour = Enum("Colour", "RED GREEN")
Level = IntEnum("Level", "LOW")
Letter = StrEnum("Letter", "A")
Access = Flag("Access", "READ WRITE")


class Pair(NamedTuple):
    number: int
    text: str


class ClocksGoBack(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=-moment.fold)


NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)
AMBIGUOUS = NOON.replace(tzinfo=ClocksGoBack())

# Each row is one key in all its forms, with its bytes and key group. These are stored: they can never change.
KEYS = [
    ([None], b"n", 82),
    ([0, 0.0, -0.0, False, Decimal("-0.00"), Decimal("0e999999999"), numpy.False_], b"i\x01\x00", 124),
    ([1, 1.0, True, Level.LOW, Decimal("1.00"), Fraction(1), numpy.int64(1), numpy.True_], b"i\x01\x01", 106),
    ([-1, -1.0, Decimal(-1), numpy.int8(-1), numpy.float16(-1)], b"i\x01\xff", 113),
    ([128], b"i\x02\x00\x80", 91),
    ([2**70, 2.0**70, Decimal(2**70)], b"i\t@\x00\x00\x00\x00\x00\x00\x00\x00", 28),
    (
        [0.5, Decimal("0.50"), Fraction(1, 2), numpy.float32(0.5), numpy.float64(0.5), numpy.longdouble(0.5)],
        b"f?\xe0\x00\x00\x00\x00\x00\x00",
        70,
    ),
    ([0.1, Decimal.from_float(0.1)], b"f?\xb9\x99\x99\x99\x99\x99\x9a", 16),
    ([Decimal("0.1"), Decimal("0.10"), Fraction(1, 10)], b"r\x01\x01\x01\n", 63),
    ([float("inf"), Decimal("Infinity")], b"f\x7f\xf0\x00\x00\x00\x00\x00\x00", 101),
    ([""], b"s\x00", 74),
    (["a", Letter.A, numpy.str_("a")], b"s\x01a", 20),
    (["é\ud800"], b"s\x05\xc3\xa9\xed\xa0\x80", 69),
    (["x" * 255], b"s\xff\x00\x00\x00\x00\x00\x00\x00\xff" + b"x" * 255, 32),
    ([b"a", numpy.bytes_(b"a")], b"b\x01a", 83),
    ([UUID(int=1)], b"u\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01", 84),
    ([date(2024, 5, 1)], b"d\x03\x0bF\xbf", 1),
    ([NOON, NOON.astimezone(timezone(timedelta(hours=2)))], b"t\x07\x06\x17c9\xd90\x00", 13),
    ([AMBIGUOUS, AMBIGUOUS.replace(fold=1)], b"T\x07\x06\x17c9\xd90\x00", 46),
    ([Colour.RED], b"e\nColour.RED", 26),
    ([Access.READ | Access.WRITE, Access(3)], b"e\x08Access.3", 89),
    ([()], b"()", 57),
    (
        [(1, "a"), (True, Letter.A), Pair(1, "a"), (Decimal(1), "a"), Pair(numpy.int64(1), "a")],
        b"(i\x01\x01s\x01a)",
        102,
    ),
    ([((1,), "a")], b"((i\x01\x01)s\x01a)", 82),
]


@pytest.mark.parametrize(("forms", "encoded", "group"), KEYS, ids=[ascii(row[1])[:30] for row in KEYS])
def test_equal_keys_have_the_same_pinned_bytes_and_group(forms, encoded, group):
    for key in forms:
        assert key == forms[0]
        assert (encode_key(key), key_group(key)) == (encoded, group)


def test_no_keys_bytes_start_with_anothers():
    for one, other in combinations(sorted(encoded for _, encoded, _ in KEYS), 2):
        assert not other.startswith(one)


@pytest.mark.parametrize("parallelism", [1, 7])
async def test_equal_keys_share_state_and_unequal_keys_do_not(parallelism):
    def remember(seen, record):
        return (seen or 0) + 1, (record[0], seen or 0)

    records = [(row, key) for row, (forms, _, _) in enumerate(KEYS) for key in forms]
    out = await through(records, lambda s: s.key_by(1, parallelism=parallelism).stateful_map(remember))
    assert sorted(out) == [(row, seen) for row, (forms, _, _) in enumerate(KEYS) for seen in range(len(forms))]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (float("nan"), "NaN"),
        ((1, (float("nan"),)), "NaN"),
        (datetime(2024, 1, 1), "naive"),
        ([1], "type list"),
        ((1, {}), "type dict"),
        (frozenset(), "type frozenset"),
        (bytearray(), "type bytearray"),
        (Decimal("NaN"), "NaN"),
        (Decimal("sNaN"), "NaN"),
        (numpy.float32("nan"), "NaN"),
        (Decimal("1e999999999"), "2,000 digits"),
        ((1, Decimal("1e-999999999")), "2,000 digits"),
        (numpy.timedelta64(1, "ns"), "type numpy.timedelta64"),
        (numpy.datetime64(1, "ns"), "type numpy.datetime64"),
        (numpy.array([1]), "type numpy.ndarray"),
        (1j, "type complex"),
        (object(), "type object"),
    ],
)
@pytest.mark.parametrize("neighbour", [1, "a", (1, 2)])
async def test_an_invalid_key_names_the_step_and_the_record(key, message, neighbour):
    records = [[neighbour]] * 10 + [[key], [neighbour]]
    with pytest.raises(StepError, match=message) as caught:
        await through(records, lambda s: s.key_by(0, name="keys"))
    assert caught.value.step == "keys"
    assert caught.value.record is records[10]


def test_each_key_group_has_one_subtask_at_every_parallelism():
    for parallelism in range(1, KEY_GROUPS + 1):
        owners = [subtask for subtask in range(parallelism) for _ in groups_of_subtask(subtask, parallelism)]
        assert owners == [subtask_of_group(group, parallelism) for group in range(KEY_GROUPS)]


def test_a_column_of_plain_keys_has_the_groups_of_its_keys():
    random = Random(1)
    numbers = [sign * 2**bits + step for sign in (1, -1) for bits in range(80) for step in (-1, 0, 1)]
    unsigned = [*(each for each in numbers if 0 <= each < 2**64), *map(random.getrandbits, range(65))]
    for keys in ([*numbers, True, Level.LOW], [*unsigned, True, Level.LOW], ["", "é", "x" * 254]):
        assert plain_key_groups(keys) == bytes(map(key_group, keys))
    for others in ([1, 2**3000], [1, 1.0], ["a", "x" * 255], ["a", "\ud800"], ["a", Letter.A], [None], [(1, 2)]):
        assert plain_key_groups(others) is None
