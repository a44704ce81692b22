"""Each kind of key and of record: on disk, in journals, in joins and in flight.

The input is eight rounds through `KEYS`. The "cold" steps see only the first and the last, so nothing but its address
finds what they have.
"""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from math import inf, nan
from uuid import UUID
from zoneinfo import ZoneInfo

from flowlet import Change, EventTime, Row, WindowResult

from .parts import Base, Script
from .records import Access, Address, Colour, Flat, Hooked, Level, Loose, Model, Nested, Side, Slotted, Spot, Unslotted

BERLIN = ZoneInfo("Europe/Berlin")
DEPTH = 3000
KEYS = [
    *[None, True, 0, -129, 2**70, 7.0, 0.1, -inf],
    *[Decimal("0.3"), Decimal("0.25"), Decimal("1E+3") + 1, Fraction(1, 3), Fraction(16, 2)],
    *["", "zoë", "\ud800", "x" * 198, "x" * 199, "x" * 300, b"", b"\xff\x00"],
    *[UUID(int=2**100 + 5), date(2024, 2, 29), datetime(1960, 1, 1, 0, 0, 0, 1, UTC)],
    *[datetime(2024, 7, 1, tzinfo=BERLIN), datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN)],
    *[Colour.RED, Level.LOW, Side.LEFT, Access.READ | Access.WRITE],
    *[(), (1, ("a", None), 2.5), Spot(1, 2), ("x" * 300, 1)],
    *[Address("Ulm"), Address("Ulm", 3, 89073), Flat(1, "a"), Model(number=1)],
]
ROUND = len(KEYS)
KINDS = [
    lambda n: Loose(n, [Colour.GREEN, Level.HIGH, Side.RIGHT, Access.READ | Access.WRITE]),
    lambda n: Address("Bonn", n),
    lambda n: Flat(n, "flat"),
    lambda n: Nested(parts=[Flat(n, "inner")], number=n),
    lambda n: Model(number=n),
    lambda n: Slotted(n, "slotted"),
    Unslotted,
    lambda n: Spot(n, -n),
    Hooked,
    lambda n: WindowResult("key", n, 0, 1000),
    lambda n: Change(n, Row("key", 1), None),
    lambda n: {"number": n, "text": "flat"},
    lambda n: {"number": [Decimal(n), date.fromordinal(n + 1)]},
]
# None of these is a key.
COMPARED = [
    *[{"b": 1, "a": [2]}, {"only": 1}, [1, 2], (1, [2]), {3, "x"}, nan, Decimal("NaN"), bytearray(b"x")],
    *[timedelta(1, 2, 3), time(1, 2), datetime(2024, 1, 1), Loose(1, []), Nested(parts=[]), Model(number=2)],
    *[Address("Ulm")],
]


def record_of(number):
    return KINDS[number % len(KINDS)](number)


def previous(make):
    return lambda last, number: (make(number), (number, last))


def deep(chain, number):
    depth, end = 0, chain
    while isinstance(end, list):
        depth, end = depth + 1, end[0]
    chain = number
    for _ in range(DEPTH):
        chain = [chain]
    return chain, (depth, end)


class Subkeys:
    def on_record(self, number, ctx):
        last = ctx.map("last")
        ctx.emit((number, last.get(KEYS[number % ROUND])))
        last[KEYS[number % ROUND]] = number


class Program(Base):
    def __init__(self, folder, parallelism=3):
        super().__init__(folder)
        self.source = Script(Flat(number, "read") for number in range(8 * ROUND))
        structs = self.flow.source(self.source, time=EventTime("number", unit="s"), name="structs")
        numbers = structs.map("number", name="numbers")
        keyed = numbers.key_by(lambda number: KEYS[number % ROUND], name="keyed")
        seldom = keyed.filter(lambda number: number // ROUND in (0, 7), name="seldom")
        records = keyed.map(record_of, name="records")
        last = keyed.filter(lambda number: number >= 7 * ROUND, name="last")
        compared = seldom.key_by(lambda number: None, name="one key")
        wide = {"parallelism": parallelism}
        self.publish(
            {
                "cold": seldom.stateful_map(previous(record_of), name="cold", **wide),
                "cold subkeys": compared.process(Subkeys(), name="cold subkeys"),
                "cold distinct": compared.distinct(
                    lambda number: COMPARED[number % len(COMPARED)], within=1000, name="cold distinct"
                ),
                "warm": keyed.stateful_map(previous(record_of), name="warm", **wide),
                "columns": keyed.stateful_map(previous(lambda n: Flat(n, "kept")), name="columns"),
                "deep": keyed.filter(lambda n: n % ROUND == 0, name="one").stateful_map(deep, name="deep"),
                "joined": records.interval_join(last, lower=0, upper=1000, name="joined"),
                "in flight": records,
            }
        )

    async def leave(self):
        sizes = {"batch_size": 20, "capacity": 20}
        await self.leave_in_stages(self.source, ROUND, 2 * ROUND, 3 * ROUND, sizes)
