"""Each step and accumulator that format 1 lacks or stores otherwise, on disk and in journals.

There is one split, and no record of a join is late, so no race can change the result.
"""

from datetime import UTC, datetime
from decimal import Decimal
from itertools import count
from math import inf, nan

from flowlet import TTL, EventTime, agg, triggers, windows

from .parts import AGES, Base, Script
from .records import Event

MINUTE, HOUR = 60, 3600
# In Berlin the next day has 23 hours.
START_MS = int(datetime(2024, 3, 30, 12, tzinfo=UTC).timestamp() * 1000)
DELAY = 10 * HOUR
ZONES = {"a": "Europe/Berlin", "b": "Asia/Kathmandu", "c": "America/St_Johns"}
_numbers = count()


def at(key, *minutes):
    return [Event(next(_numbers), key, START_MS + minute * 60_000) for minute in minutes]


def regular(first, last, keys="abc"):
    """One for each half hour, a little out of order."""
    return [at(keys[n * n % 7 % len(keys)], n * 30 - n % 4 * 25)[0] for n in range(first, last)]


def crowded(crowd, strung, minute):
    """More records of one millisecond, and more sessions of one key, than a page of a timeline has."""
    return [*at(crowd, *[minute] * 84), *at(strung, *range(minute, minute + 140, 2))]


def wide(minute):
    return [event for number in range(40) for event in at(f"k{number}", minute)]


STAGES = [
    # On disk. Nothing touches "d", "e" and "f" again before the kill, and "v" never comes again.
    [*regular(0, 44, "abcd"), *crowded("e", "f", 1300), *at("d", 1310, 1320, 1330), *wide(1010), *at("v", 1000, 1150)],
    # In journals.
    [*regular(44, 48), *at("straggler", 100), *crowded("g", "h", 1400), *at("i", *range(1400, 1424, 2))],
    # The first joins two sessions, which cancels their ends in a large heap.
    [*at("h", 1451), *regular(48, 53)],
    # The first of these fires the windows of `wide`, which the gate stops halfway.
    [
        *at("a", 1690),
        *regular(57, 70),
        *[event for key in "defghi" for event in at(key, 1700, 1701, 1703, 1703)],
        # They join sessions that wait in pages.
        *at("h", 1531, 1533),
        *regular(70, 110, "abcd"),
        *[event for key in "efghi" for event in at(key, 3300, 3301, 3302)],
    ],
]
# By a row's number. Each kind of subtotal comes into a group, and leaves it again.
AMOUNTS = {
    "float": lambda n: n / 10 + (1e18 if n % 5 == 0 else 0),
    "decimal": lambda n: Decimal(n).scaleb(-(n % 3)),
    "odd": lambda n: (nan, inf, 1.5, 2.5, -inf, 3.5, 4.5)[n % 7],
    "whole": lambda n: n,
}


def is_version(event):
    return event.ms == START_MS + 1000 * 60_000 if event.key == "v" else event.number % 5 == 0


def extremes(event):
    return (0, -event.number, event.number, inf, event.number / 7, -inf, event.number, nan)[event.number % 8]


def pairs(seen, event):
    return (seen or 0) + 1, [] if event.number % 3 else [(seen, event.number), event.key]


class Collections:
    def on_record(self, event, ctx):
        numbers, recent = ctx.map("numbers"), ctx.list("recent")
        numbers[event.number * 37 % 101] = event.number
        if len(numbers) > 75:
            del numbers[next(iter(numbers))]
        elif event.number % 10 == 0:
            next(iter(numbers))  # A loop over a large map is what orders it.
        recent.append(event.number)
        if len(recent) > 50:
            recent.popleft()
        ctx.list("brief", TTL(12 * HOUR, time="event")).append(event.number)
        ctx.map("lasting", AGES)[event.number % 3] = event.number
        ctx.set_timer(at_ms=event.ms + 4 * HOUR * 1000, tag="report")

    def on_timer(self, timer, ctx):
        maps = [list(ctx.map("numbers").items()), dict(ctx.map("lasting", AGES))]
        lists = [list(ctx.list("recent")), list(ctx.list("brief", TTL(12 * HOUR, time="event")))]
        ctx.emit((ctx.key, timer.at_ms, *maps, *lists))


def windows_of(keyed, few, zones):
    every = triggers.OnWatermark(early=triggers.Every(2 * HOUR, time="event"))
    early = triggers.OnWatermark(early=triggers.Count(7))
    seldom = triggers.OnWatermark(early=triggers.Every(11 * HOUR, time="event"))
    never = triggers.OnWatermark(early=triggers.Every(AGES))
    numbers = agg.Collect("number")
    figures = agg.Fields(
        none=agg.Sum(lambda event: None),
        sum=agg.Sum("number"),
        mean=agg.Mean("number"),
        least=agg.Min("number"),
        most=agg.Max("number"),
        distinct=agg.CountDistinct(lambda event: (extremes(event), event.number % 2)),
        **{f"q{percent}": agg.Quantile(percent / 100, extremes) for percent in (0, 20, 30, 50, 70, 100)},
    )
    by_key = windows.Calendar("day", tz=lambda key: zones.get(key, "Pacific/Auckland"))
    made = {
        "hours": (keyed.window(windows.Tumbling(HOUR)), agg.Count()),
        "days": (keyed.window(windows.Calendar("day", tz="Europe/Berlin")), figures),
        "zoned": (keyed.window(by_key), agg.Sum("number")),
        "zoned panes": (few.window(by_key, trigger=early), agg.Sum("number")),
        "running total": (few.window(windows.Sliding(12 * HOUR, HOUR)), agg.Count()),
        "two stacks": (few.window(windows.Sliding(12 * HOUR, HOUR)), agg.Max(lambda event: event.number * 37 % 101)),
        "queues": (few.window(windows.Sliding(6 * HOUR, 2 * HOUR)), numbers),
        "sessions": (few.window(windows.Session(1.5 * MINUTE)), agg.Sum("number")),
        "session panes": (few.window(windows.Session(1.5 * MINUTE), trigger=seldom), agg.Sum("number")),
        "every": (few.window(windows.Sliding(24 * HOUR, 12 * HOUR), trigger=every), agg.Count()),
        "stragglers": (keyed.window(windows.Sliding(48 * HOUR, 24 * HOUR)), agg.Sum("number")),
        "merging": (few.window(windows.Session(45 * MINUTE), trigger=every, allowed_lateness=HOUR), agg.Count()),
        "clock": (few.window(windows.Tumbling(24 * HOUR), trigger=never), agg.Count()),
        "long counts": (few.window(windows.Count(71, 1)), agg.Min("number")),
        "counts": (few.window(windows.Count(15, 3)), agg.Sum("number")),
    }
    return {name: window.aggregate(aggregator, name=name) for name, (window, aggregator) in made.items()}


def groups_of(few):
    """Rows are by a number that comes again, so that their values leave the accumulators."""
    rows = few.key_by(lambda event: 19 if event.key == "v" else event.number % 19, name="slots").aggregate(
        agg.Last("number"), name="rows"
    )
    parts = {
        f"{kind} {aggregator.__name__}": aggregator(lambda row, amount=amount: amount(row.value))
        for kind, amount in AMOUNTS.items()
        for aggregator in (agg.Sum, agg.Mean)
    }
    figures = agg.Fields(
        **parts,
        distinct=agg.CountDistinct(lambda row: AMOUNTS["odd"](row.value)),
        median=agg.Quantile(0.5, "value"),
        most=agg.Max("value"),
        first=agg.First("value"),
        top=agg.TopK(2, "value"),
    )
    groups = rows.group_by(lambda row: (row.key + row.value // 100) % 4, name="grouping").aggregate(
        figures, name="groups"
    )
    return groups.changes().map(lambda change: (change.key, *(change.new or {}).values()), name="new groups")


class Program(Base):
    def __init__(self, folder, parallelism=2):
        super().__init__(folder)
        self.zones = dict(ZONES)
        self.source = Script(event for stage in STAGES for event in stage)
        events = self.flow.source(self.source, time=EventTime("ms", unit="ms", delay=DELAY), name="events")
        keyed = events.key_by("key", name="keyed")
        few = keyed.filter(lambda event: len(event.key) == 1, name="few")
        versions = few.filter(is_version, name="versions")
        wide = {"parallelism": parallelism}
        asof = few.asof_join(versions, tolerance=3 * HOUR, name="asof", **wide)
        lasting = few.filter(lambda event: event.key in "aev", name="some").asof_join(versions, name="lasting asof")
        self.publish(
            {
                **windows_of(keyed, few, self.zones),
                "distinct": events.distinct(lambda event: event.number % 11, within=3 * HOUR, name="distinct"),
                "distinct by key": few.distinct(
                    lambda e: e.number % 2, within=5 * HOUR, name="distinct by key", **wide
                ),
                "in order": few.in_time_order(name="in order", **wide).stateful_flat_map(pairs, name="pairs"),
                "asof": asof.map(lambda pair: (pair[0].number, pair[1] and pair[1].number), name="paired"),
                "lasting asof": lasting.map(
                    lambda pair: (pair[0].number, pair[1] and pair[1].number), name="paired for good"
                ),
                "collections": few.process(Collections(), name="collections", **wide),
                "groups": groups_of(few),
            }
        )

    async def resume(self, **options):
        self.zones["v"] = "Asia/Tokyo"  # Its open windows keep the zone that is stored.
        return await super().resume(**options)

    async def leave(self):
        await self.leave_in_stages(self.source, *(sum(map(len, STAGES[:stages])) for stages in (1, 2, 3)))
