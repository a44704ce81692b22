"""Calendar windows against `zoneinfo`, on the clock, and with a zone for each key."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta, timezone
from functools import cache
from itertools import pairwise
from random import Random
from zoneinfo import ZoneInfo

import pytest

from flowlet import (
    Checkpoints,
    EventTime,
    Flow,
    FlowError,
    IngestionTime,
    StateError,
    StepError,
    agg,
    triggers,
    windows,
)
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.times import EARLIEST_MS, LATEST_MS, epoch_ms, to_datetime
from flowlet.testing import Harness
from tests.joins.flows import exactly_once, joining, over, stored_entries
from tests.tables.flows import start

from .flows import windowed

HOUR, DAY = 3_600_000, 86_400_000
FIRST_DAY = {
    "day": lambda day: day,
    "week": lambda day: day - timedelta(day.weekday()),
    "month": lambda day: day.replace(day=1),
    "quarter": lambda day: date(day.year, (day.month - 1) // 3 * 3 + 1, 1),
    "year": lambda day: date(day.year, 1, 1),
}
# A day on or beside which each zone's clock does something odd.
ODD_DAYS = [
    ("Australia/Lord_Howe", "2023-10-01"),  # Half an hour forward.
    ("Australia/Lord_Howe", "2018-04-01"),  # And back.
    ("America/Sao_Paulo", "2017-10-15"),  # No midnight.
    ("America/Sao_Paulo", "2018-02-18"),  # From midnight back to 23:00.
    ("America/Havana", "2012-04-01"),  # A quarter without its midnight.
    ("America/Havana", "2020-11-01"),  # A month with two.
    ("Asia/Beirut", "2024-03-31"),  # No midnight.
    ("Pacific/Apia", "2011-12-30"),  # No such day.
    ("Pacific/Kiritimati", "1995-01-01"),  # A year without its last day.
    ("Asia/Kathmandu", "1986-01-01"),  # A year that begins at 00:15.
    ("Europe/Paris", "1968-02-29"),
]
ZONES = sorted({zone for zone, _ in ODD_DAYS})


def at(text):
    return epoch_ms(datetime.fromisoformat(text).replace(tzinfo=UTC))


def period_of(unit, zone, time):
    return FIRST_DAY[unit](to_datetime(time, ZoneInfo(zone)).date())


def assert_whole_period(unit, zone, start, end):
    before, first, last, after = (period_of(unit, zone, time) for time in (start - 1, start, end - 1, end))
    assert before < first == last < after


@pytest.mark.parametrize("unit", FIRST_DAY)
def test_every_window_is_a_period_of_zoneinfos_local_dates(unit):
    for zone, day in ODD_DAYS:
        find = windows.window_finder(windows.Calendar(unit, zone))
        for time in range(at(day) - 2 * DAY, at(day) + 2 * DAY, HOUR // 4):
            for instant in (time - 1, time):
                [(start, end)] = find(instant)
                assert start <= instant < end
                assert_whole_period(unit, zone, start, end)
    for zone in ("Etc/GMT-14", "Etc/GMT+12"):
        for time in (EARLIEST_MS, LATEST_MS):
            [(start, end)] = windows.window_finder(windows.Calendar(unit, zone))(time)
            assert start <= time < end <= start + 366 * DAY


def test_a_clock_that_goes_back_into_the_day_before_stays_in_the_new_day():
    find = windows.window_finder(windows.Calendar("day", "America/St_Johns"))
    assert to_datetime(again := at("2010-11-07 03:00"), ZoneInfo("America/St_Johns")).day == 6
    assert find(again) == [(at("2010-11-07 02:30"), at("2010-11-08 03:30"))]


async def upset(h, random, build):
    if (chance := random.random()) < 0.5:
        await (h.crash() if chance < 0.25 else h.restart(build()))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.soak) for n in range(4, 200))])
async def test_results_and_late_records_are_zoneinfos_through_crashes_and_rescaling(seed):
    random, by_key, lateness = Random(seed), seed % 2, seed // 2 % 2 * 9 * HOUR
    unit, (zone, day) = random.choice(["day", "day", *FIRST_DAY]), random.choice(ODD_DAYS)
    zone_of = (lambda key: [zone, *ZONES][key]) if by_key else lambda key: zone
    times = [at(day) + (n - 50 - random.randrange(30)) * HOUR - random.randrange(2) for n in range(120)]
    records = [(random.randrange(5), time, number) for number, time in enumerate(times)]

    def build():
        options = {"allowed_lateness": lateness / 1000, "parallelism": random.randint(1, 3)}
        return windowed(windows.Calendar(unit, zone_of if by_key else zone), agg.Collect(2), **options)

    options = {"batch_size": random.choice([1, 7, 1024]), "cache_bytes": random.choice([1, Checkpoints.cache_bytes])}
    async with Harness(build(), **options) as h:
        for first in range(0, len(records), 20):
            await h.send("in", *records[first : first + 20])
            await upset(h, random, build)
        await h.watermark("in", at(day) + 400 * DAY)
        results, late = h.take("out"), h.take("late")
        await h.restart()
        assert stored_entries(h.job, "window") == 0
    expected, expected_late = defaultdict(set), []
    for key, time, number in records:
        period = period_of(unit, zone_of(key), time)
        if period_of(unit, zone_of(key), max(times[:number], default=time) - lateness) > period:
            expected_late.append((key, time, number))
        else:
            expected[key, period].add(number)
    assert sorted(late) == sorted(expected_late)
    assert {(r.key, FIRST_DAY[unit](r.start.date())): set(r.value) for r in results} == expected
    assert lateness or len(results) == len(expected)
    for r in results:
        assert r.start.tzinfo == r.end.tzinfo == ZoneInfo(zone_of(r.key))
        assert_whole_period(unit, zone_of(r.key), r.start_ms, r.end_ms)


@pytest.mark.parametrize("tz", ["America/Havana", lambda key: "America/Havana"], ids=["fixed", "by key"])
@pytest.mark.parametrize("clock", ["processing", "ingestion", "idle"])
async def test_a_month_closes_on_time_without_input_across_crashes_in_few_stops(clock, tz, monkeypatch):
    begun, end = at("2012-03-01 06:00"), at("2012-04-01 05:00")
    time = {"ingestion": IngestionTime(), "idle": EventTime(1, unit="ms", idle_after=1)}.get(clock)
    flow, stream = start(time=time)
    months = stream.key_by(0).window(windows.Calendar("month", tz), time="event" if time else "processing")
    exactly_once(months.reduce(max), "out")
    settle, stops = Harness.settle, []
    monkeypatch.setattr(Harness, "settle", lambda harness: stops.append(harness.now_ms) or settle(harness))
    async with Harness(flow, start_ms=begun) as h:
        await h.send("in", ("ann", begun))
        await h.advance(timedelta(days=10))
        await h.restart()
        await h.advance(timedelta(days=10))
        await h.crash()
        # An idle watermark sets out `idle_after` behind the clock.
        await h.advance((end + 1000 * (clock == "idle") - 1 - h.now_ms) / 1000)
        assert h.take("out") == []
        await h.advance(0.1 if time else 0.001)
        [result] = h.take("out")
        assert (str(result.start), str(result.end)) == ("2012-03-01 00:00:00-05:00", "2012-04-01 01:00:00-04:00")
        await h.crash()
        await h.advance(timedelta(days=40))
        assert h.take("out") == []
    assert len(stops) < 1000  # There are 26 million ticks in a month.


@pytest.mark.parametrize("tz", ["Asia/Beirut", lambda key: ZoneInfo("Asia/Beirut")], ids=["fixed", "by key"])
async def test_a_table_has_a_row_for_each_month_with_early_results_until_keep_has_passed(tz):
    flow, stream = start(time=EventTime(1, unit="ms"))
    months = stream.key_by(0).window(windows.Calendar("month", tz), trigger=triggers.OnWatermark(triggers.Count(1)))
    table = months.table(agg.Count(), keep=timedelta(days=20))
    march, april = at("2024-02-29 22:00"), at("2024-03-31 21:00")
    async with Harness(flow) as h:
        await h.send("in", ("ann", march), ("bob", march), ("ann", april - 1), ("ann", april))
        await h.restart()
        assert await h.job.table(table).windows("ann") == [(march, 2), (april, 1)]
        await h.watermark("in", april + 20 * DAY)
        assert await h.job.table(table).windows("ann") == [(april, 1)]


@pytest.mark.parametrize("by_key", [False, True])
async def test_a_join_pairs_the_records_of_one_local_day(by_key):
    random, zone_of = Random(0), (ZONES.__getitem__ if by_key else lambda key: "Pacific/Apia")
    sides = [
        [(random.randrange(len(ZONES)), at("2011-12-28") + n * HOUR, side) for n in range(90)] for side in range(2)
    ]

    def build():
        calendar = windows.Calendar("day", zone_of if by_key else "Pacific/Apia")
        return joining(over(calendar, parallelism=random.randint(1, 3)))

    async with Harness(build(), cache_bytes=1) as h:
        for first in range(0, 90, 30):
            for name, records in zip(("left", "right"), sides):
                await h.send(name, *records[first : first + 30], (None, records[first + 29][1]))
                await upset(h, random, build)
        await h.send("left", sides[0][0])
        for name in ("left", "right"):
            await h.watermark(name, at("2012-02-01"))
        day_of = cache(lambda record: (record[0], period_of("day", zone_of(record[0]), record[1])))
        assert Counter(h.take("pairs")) == Counter((a, b) for a in sides[0] for b in sides[1] if day_of(a) == day_of(b))
        assert h.take("late") == [sides[0][0]]
        await h.restart()
        assert stored_entries(h.job) == 0


@pytest.mark.parametrize("lateness", [0, 60])
async def test_a_key_that_moves_keeps_its_open_month_and_the_next_begins_where_that_ends(lateness):
    def living_in(zone):
        return windowed(windows.Calendar("month", lambda key: zone), agg.Count(), allowed_lateness=lateness)

    async with Harness(living_in("Europe/Paris")) as h:
        await h.send("in", ("ann", at("2025-01-10")))
        await h.restart(living_in("America/New_York"))
        await h.send("in", ("ann", at("2025-01-20")), ("bob", at("2025-02-01 01:00")))
        # It is still January in New York, and Ann's has been billed.
        await h.send("in", ("ann", at("2025-02-01 02:00")))
        await h.end()
        assert [(r.key, str(r.start), str(r.end), r.value) for r in h.take("out")] == [
            ("ann", "2025-01-01 00:00:00+01:00", "2025-02-01 00:00:00+01:00", 2),
            ("bob", "2025-01-01 00:00:00-05:00", "2025-02-01 00:00:00-05:00", 1),
            ("ann", "2025-01-31 18:00:00-05:00", "2025-03-01 00:00:00-05:00", 1),
        ]


@pytest.mark.parametrize("unit", ["day", "week"])
async def test_windows_never_overlap_and_each_record_counts_once_whatever_the_function_answers(unit):
    random = Random(unit)
    zones = ["Etc/GMT-14", "Etc/GMT+12", "UTC", "Pacific/Apia", "Asia/Kathmandu"]
    records = [(random.randrange(150), at("2011-12-25") + random.randrange(240) * HOUR) for _ in range(2000)]
    flow = windowed(windows.Calendar(unit, lambda key: random.choice(zones)), agg.Collect(), delay_ms=10 * DAY)
    async with Harness(flow) as h:
        await h.send("in", *records)
        await h.end()
        results = sorted(h.take("out"), key=lambda r: (r.key, r.start_ms))
    assert sorted(record for r in results for record in r.value) == sorted(records)
    assert all(r.start_ms <= time < r.end_ms for r in results for _, time in r.value)
    assert all(a.end_ms <= b.start_ms for a, b in pairwise(results) if a.key == b.key)


@pytest.mark.parametrize("step", ["once", "panes", "join"])
async def test_a_record_whose_key_has_no_zone_goes_the_way_of_on_error(step):
    zones = {"ann": "UTC", "bob": "Mars/Olympus", "cy": None, "di": 3}

    def build(on_error):
        flow, calendar = Flow("zones", on_error=on_error), windows.Calendar("day", zones.__getitem__)
        keyed = flow.source(IterableSource([]), time=EventTime(1, unit="ms"), name="in").key_by(0)
        if step == "join":
            results = keyed.join(keyed.filter(lambda record: record[0] == "ann"), calendar, name="days")
        else:
            results = keyed.window(calendar, allowed_lateness=int(step == "panes")).aggregate(agg.Count(), name="days")
        results.sink(ListSink(), name="out")
        if on_error == "dead_letter":
            flow.dead_letters.sink(ListSink(), name="letters")
        return flow

    async with Harness(build("dead_letter")) as h:
        await h.send("in", *[(key, 0) for key in ("eve", *zones)])
        await h.end()
        assert len(h.take("out")) == 1
        errors = {letter.record[0]: letter.error for letter in h.take("letters")}
    assert errors.pop("eve").type == "KeyError"
    assert all("tz function" in error.message and repr(zones[key]) in error.message for key, error in errors.items())
    assert len(errors) == 3
    async with Harness(build("fail")) as h:
        with pytest.raises(StepError, match=r"'days' failed on \('eve', 0\): KeyError"):
            await h.send("in", ("eve", 0))


async def test_bad_arguments_and_another_calendar_are_refused():
    async def looked_up(key):
        return "UTC"

    with pytest.raises(FlowError, match="tz is a tzinfo or a name such as 'Europe/Paris', not 'Paris'"):
        windows.Calendar("day", "Paris")
    for calendar, keyed, problem in [
        (windows.Calendar("months"), True, "unit must be one of 'day', .*not 'months'"),
        (windows.Calendar("day", looked_up), True, "async def"),
        (windows.Calendar("day", ZoneInfo), False, "call key_by first"),
    ]:
        with pytest.raises(FlowError, match=f"step 'window': .*{problem}"):
            windowed(calendar, agg.Count(), keyed=keyed)
    for other in (windows.Calendar("week"), windows.Calendar("day", "Asia/Tokyo"), windows.Calendar("day", ZoneInfo)):
        async with Harness(windowed(windows.Calendar("day"), agg.Count())) as h:
            await h.send("in", ("UTC", 0))
            await h.restart(windowed(windows.Calendar("day", "UTC"), agg.Count()))
            with pytest.raises(StateError, match="definition has changed"):
                await h.restart(windowed(other, agg.Count()))


@pytest.mark.parametrize("tz", ["UTC", lambda key: "UTC"], ids=["fixed", "by key"])
async def test_in_a_batch_of_many_days_only_the_records_that_fail_are_given_up(tz):
    flow, stream = start(time=EventTime(1, unit="ms", delay=timedelta(days=20)))
    sums = stream.key_by(0).window(windows.Calendar("day", tz)).aggregate(agg.Sum(2), on_error="dead_letter")
    sums.sink(ListSink(), name="out")
    flow.dead_letters.sink(ListSink(), name="letters")
    good = [("ann", n % 9 * DAY, 1) for n in range(270)]
    bad = [("ann", 3 * DAY), ("ann", 5 * DAY, "text")]
    async with Harness(flow) as h:
        await h.send("in", *good[:200], *bad, *good[200:])
        await h.end()
        assert [(r.start.day, r.value) for r in h.take("out")] == [(day, 30) for day in range(1, 10)]
        assert [letter.record for letter in h.take("letters")] == bad


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28], ids=["spilled", "in memory"])
async def test_windows_in_many_zones_add_no_tables_and_are_migrated(cache_bytes):
    def build(**options):
        flow, stream = start(time=EventTime(1, unit="ms", delay=timedelta(days=20)))
        days = stream.key_by(0).window(windows.Calendar("day", lambda key: timezone(timedelta(minutes=key))))
        days.aggregate(agg.Count(), name="days", **options).sink(ListSink(), name="out")
        return flow

    records = [(key, day * DAY + 12 * HOUR) for key in range(30) for day in range(3)]
    async with Harness(build(), cache_bytes=cache_bytes) as h:
        await h.send("in", *records)
        # Each table that has changed costs a checkpoint as much as dozens of entries do.
        [step] = h.job._supervisor.run.execution.operators["days"]
        assert len(step.context.state.tables) == 1 + 3
        await h.restart(build(migrate=lambda count: 10 * count))
        await h.send("in", *records)
        await h.end()
        expected = [(key, day * DAY - key * 60_000, 11) for day in range(3) for key in reversed(range(30))]
        assert [(r.key, r.start_ms, r.value) for r in h.take("out")] == expected
