"""The as-of join: against DuckDB, its edge cases, and what it keeps."""

from collections import Counter
from random import Random
from unittest.mock import patch

import duckdb
import pytest

from flowlet import Checkpoints, EventTime, Flow, FlowError, StateError, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.operators.joins import asof, base
from flowlet.state import timelines
from flowlet.testing import Harness

from .flows import exactly_once, joining, stored_entries, two_sides
from .test_against_model import Members

SIDES = "left", "right"


def as_of(tolerance_ms=None, **options):
    tolerance = None if tolerance_ms is None else tolerance_ms / 1000
    return lambda left, right: left.asof_join(right, tolerance, name="join", **options)


def by_duckdb(lefts, rights, tolerance_ms):
    """Records are `(key, time, number)`. DuckDB leaves ties open, so it is given the last version of each time."""
    with duckdb.connect(config={"threads": 1}) as database:
        for name, records in (("l", lefts), ("r", {record[:2]: record for record in rights}.values())):
            rows = ", ".join(str(tuple(record)).replace("None", "NULL") for record in records)
            database.execute(f"CREATE TABLE {name} (k INT, t BIGINT, n INT); INSERT INTO {name} VALUES {rows}")
        near = "true" if tolerance_ms is None else f"l.t - r.t <= {tolerance_ms}"
        query = f"SELECT l.n, CASE WHEN {near} THEN r.n END FROM l ASOF LEFT JOIN r ON l.k = r.k AND l.t >= r.t"
        return Counter(database.execute(query).fetchall())


def disordered(random, size, delay, keys):
    now, records = -20, []
    for number in range(size):
        now += random.choice([0, 0, 0, 1, 1, 6])
        records.append((random.choice(keys), now - random.randint(0, delay), number))
    return records


async def wait_until(h, watermark):
    for side in SIDES:
        await h.watermark(side, watermark)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.soak) for n in range(8, 400))])
async def test_it_equals_duckdb_at_any_batch_size_and_crash_point(seed):
    random = Random(seed)
    delay, tolerance = random.choice([0, 3, 40]), random.choice([None, None, 0, 2, 15])
    sides = [disordered(random, 70, delay, [0, 0, 0, 0, 1, 2 + side, None]) for side in range(2)]

    def build():
        flow, left, right = two_sides(delay_ms=delay)
        pairs = as_of(tolerance, parallelism=random.randint(1, 3))(left, right)
        # A window of one millisecond shows each pair's time, and loses it if the watermark was ahead of it.
        instants = pairs.window(windows.Tumbling(0.001)).aggregate(Members())
        exactly_once(instants.flat_map(lambda r: [(r.start_ms, *pair) for pair in r.value]), "pairs")
        return flow

    options = {"batch_size": [1, 3, 1024], "capacity": [1, 5, 8192], "cache_bytes": [1, Checkpoints.cache_bytes]}
    cramped = seed % 2
    with (
        patch.object(timelines, "_PAGE_SIZE", 2 if cramped else timelines._PAGE_SIZE),
        patch.object(base, "_LEAST_ROOM", -3 if cramped else base._LEAST_ROOM),
        patch.object(asof, "_MOST_IN_A_NOTE", 1 if cramped else asof._MOST_IN_A_NOTE),
    ):
        async with Harness(build(), **{name: random.choice(values) for name, values in options.items()}) as h:
            unsent = {name: list(records) for name, records in zip(SIDES, sides)}
            while names := [name for name in SIDES if unsent[name]]:
                name, size = random.choice(names), random.randint(1, 30)
                await h.send(name, *unsent[name][:size])
                del unsent[name][:size]
                if (upset := random.random()) < 0.4:
                    await (h.crash() if upset < 0.2 else h.restart(build()))
            await wait_until(h, 10**6)
            pairs = h.take("pairs")
            await h.restart()
            kept = stored_entries(h.job)
    assert Counter((left[2], right and right[2]) for _, left, right in pairs) == by_duckdb(*sides, tolerance)
    assert all(time == left[1] for time, left, _ in pairs)
    assert kept == (len({record[0] for record in sides[1]} - {None}) if tolerance is None else 0)


async def test_the_last_version_of_a_time_wins_and_a_record_waits_until_the_watermark_is_past_it():
    async with Harness(joining(as_of()), watermarks="manual") as h:
        await h.send("left", ("a", 5, "second"), ("a", 4, "first"), ("a", 5, "third"), (None, 9, "keyless"))
        await h.send("right", ("a", 5, "old"), (None, 1, "keyless"))
        assert h.take("pairs") == [((None, 9, "keyless"), None)]
        await wait_until(h, 5)
        assert h.take("pairs") == [(("a", 4, "first"), None)]
        await h.send("right", new := ("a", 5, "new"))
        await wait_until(h, 6)
        assert h.take("pairs") == [(("a", 5, "second"), new), (("a", 5, "third"), new)]
        assert h.take("late") == []


async def test_a_late_version_serves_later_records_unless_it_is_outdated_and_a_late_record_has_no_pair(caplog):
    async with Harness(joining(as_of(50)), watermarks="manual") as h:
        await h.send("left", ("a", 110), ("b", 110), ("c", 100), ("d", 100))
        await h.send("right", ("a", 70), ("b", 90))
        await wait_until(h, 100)
        await h.send("right", *(versions := [("a", 80), ("b", 80), ("c", 50), ("d", 49)]))
        await h.send("left", ("a", 99))
        await h.crash()
        await wait_until(h, 111)
        assert h.take("late") == [*versions, ("a", 99)]
        expected = {("a", 110): ("a", 80), ("b", 110): ("b", 90), ("c", 100): ("c", 50), ("d", 100): None}
        assert dict(h.take("pairs")) == expected
    assert "serves only for results that are still to come" in caplog.text


@pytest.mark.parametrize("cache_bytes", [1, Checkpoints.cache_bytes])
@pytest.mark.parametrize("tolerance", [None, 100])
async def test_it_keeps_only_the_versions_that_can_still_match_though_no_record_asks_for_them(tolerance, cache_bytes):
    async with Harness(joining(as_of(tolerance)), watermarks="manual", cache_bytes=cache_bytes) as h:

        async def kept_at(watermark):
            await wait_until(h, watermark)
            await h.restart()
            return stored_entries(h.job)

        await h.send("right", *[(key, time) for time in range(50) for key in range(4) for _ in range(2)])
        assert await kept_at(-1) == 4 * 50
        # With a tolerance, a key also has one timer.
        each = 1 if tolerance is None else 2
        assert await kept_at(39) == 4 * (each + 10)
        assert await kept_at(149) == 4 * each
        assert await kept_at(150) == (4 if tolerance is None else 0)


@pytest.mark.parametrize("fate", ["idle", "ended"])
async def test_a_quiet_right_side_holds_records_back_until_it_is_idle_or_has_ended(fate):
    flow = Flow("quiet")
    left = flow.source(IterableSource([]), time=EventTime(1, unit="ms"), name="left").key_by(0)
    right = flow.source(IterableSource([]), time=EventTime(1, unit="ms", idle_after=5), name="right").key_by(0)
    left.asof_join(right).sink(ListSink(), name="pairs")
    async with Harness(flow) as h:
        await h.send("right", ("a", 1))
        await h.send("left", ("a", 50_000), ("a", 60_000))
        assert h.take("pairs") == []
        await (h.advance(6) if fate == "idle" else h.end("right"))
        assert h.take("pairs") == [(("a", 50_000), ("a", 1))]


async def test_many_records_of_one_instant_leave_in_order_and_a_few_at_a_time(monkeypatch):
    sizes, flush = [], base.Join._flush
    monkeypatch.setattr(base.Join, "_flush", lambda join: (sizes.append(len(join._pairs)), flush(join)))
    lefts, version = [("a", 5, number) for number in range(3000)], {0: "a", 1: 5}
    async with Harness(joining(as_of()), batch_size=100) as h:
        await h.send("left", *lefts)
        await h.send("right", version)
        await h.restart()
        await h.end()
        pairs = h.take("pairs")
    assert pairs == [(left, version) for left in lefts]
    assert max(sizes) <= 100 + asof._MOST_IN_A_NOTE
    assert len({id(right) for _, right in pairs}) == len(lefts)


async def test_bad_arguments_and_another_tolerance_are_refused():
    flow, left, right = two_sides()
    with pytest.raises(FlowError, match=r"asof_join-1.*tolerance must not be negative"):
        left.asof_join(right, -1)
    with pytest.raises(FlowError, match="asof_join needs streams with time, and the right one has none"):
        left.asof_join(flow.source(IterableSource([])).key_by(0))
    async with Harness(joining(as_of(5))) as h:
        await h.send("right", ("a", 1))
        with pytest.raises(StateError, match="tolerance_ms"):
            await h.restart(joining(as_of(6)))


async def test_erasing_a_key_leaves_nothing_of_its_records_versions_or_zones():
    flow, left, right = two_sides()
    as_of(100)(left, right).sink(ListSink(), name="pairs")
    left.window(windows.Calendar("day", lambda key: "Asia/Beirut")).reduce(max, name="days").sink(ListSink())
    async with Harness(flow, watermarks="manual", cache_bytes=1) as h:
        await h.send("right", ("a", 1), ("a", 9))
        await h.send("left", *[("a", 8)] * 40)
        await wait_until(h, 5)
        await h.restart()
        assert stored_entries(h.job) and stored_entries(h.job, "days")
        await h.job.erase("a")
        assert stored_entries(h.job) == stored_entries(h.job, "days") == 0
        await h.send("left", ("a", 10))
        await h.end()
        assert h.take("pairs") == [(("a", 10), None)]
