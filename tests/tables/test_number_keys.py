"""Equal numbers are one key, whatever their types, in memory and on disk."""

from decimal import Decimal
from fractions import Fraction

import numpy
import pytest

from flowlet import EventTime, agg, windows
from flowlet.connectors.memory import ListSink
from flowlet.testing import Harness

from .flows import contents, log_changes, start

FORMS = [Decimal("7.0"), numpy.int64(7), Fraction(7), 7, numpy.float32(7), numpy.uint8(7)]


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30], ids=["on disk", "in memory"])
async def test_in_tables_and_groups(cache_bytes):
    flow, stream = start()
    counts = stream.key_by(0, parallelism=3).aggregate(agg.Count(), name="counts")
    pairs = stream.key_by(lambda record: ("n", record[0]), parallelism=2).aggregate(agg.Count(), name="pairs")
    latest = stream.key_by(1).aggregate(agg.Last(0), name="latest")
    groups = latest.group_by("value", name="by").aggregate(agg.Count(), name="groups", parallelism=3)
    keys = [*FORMS, Decimal("0.1"), Fraction(1, 10), 0.1]
    async with Harness(flow, cache_bytes=cache_bytes) as h:
        await h.send("in", *[(key, row) for row, key in enumerate(keys)][::2])
        await h.restart()
        await h.send("in", *[(key, row) for row, key in enumerate(keys)][1::2])
        expected = {7: 6, Decimal("0.1"): 2, 0.1: 1}
        assert await contents(h.job, counts) == await contents(h.job, groups) == expected
        assert await contents(h.job, pairs) == {("n", key): count for key, count in expected.items()}
        assert [await h.job.table(counts).get(key) for key in (*FORMS, Fraction(1, 10))] == [6] * 6 + [2]


async def test_numpys_numbers_come_out_as_pythons_and_a_decimal_as_it_is():
    flow, stream = start()
    log_changes(stream.key_by(lambda key: key).aggregate(agg.Count()))
    async with Harness(flow) as h:
        await h.send("in", numpy.int64(2), numpy.True_, ("a", (numpy.float32(0.5),)), Decimal("2.50"))
        assert repr([key for key, _, _ in h.take("changes")]) == "[2, True, ('a', (0.5,)), Decimal('2.50')]"


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30], ids=["on disk", "in memory"])
@pytest.mark.parametrize("keys", [FORMS, FORMS[::-1], [("n", key) for key in FORMS]], ids=["as is", "back", "pairs"])
async def test_as_the_key_of_a_map(keys, cache_bytes):
    class Tally:
        def on_record(self, key, ctx):
            seen = ctx.map("seen")
            count = seen.pop(key) if key in seen else 0
            seen[keys[count - 1]] = 0
            seen[key] = count + 1
            ctx.emit((len(seen), seen[key]))

    flow, stream = start()
    stream.key_by(lambda _: "all").process(Tally()).sink(ListSink(), name="out")
    async with Harness(flow, cache_bytes=cache_bytes) as h:
        await h.send("in", *keys[:3])
        await h.restart()
        await h.send("in", *keys[3:])
        assert h.take("out") == [(1, count) for count in range(1, 7)]


async def test_as_the_tag_of_a_timer():
    class Remind:
        def on_record(self, record, ctx):
            tag, wanted = record
            ctx.set_timer(5, tag=tag) if wanted else ctx.cancel_timer(tag)

        def on_timer(self, timer, ctx):
            ctx.emit(timer.tag)

    flow, stream = start(time=EventTime(lambda _: 0, unit="s"))
    stream.key_by(lambda _: "all").process(Remind()).sink(ListSink(), name="out")
    async with Harness(flow) as h:
        await h.send("in", *[(tag, True) for tag in (*FORMS, Decimal(8))], (numpy.int64(8), False))
        await h.end()
        assert h.take("out") == [7]


async def test_in_a_join():
    flow, stream = start(time=EventTime(lambda _: 0, unit="s"))
    left, right = (stream.key_by(side, parallelism=3) for side in (0, 1))
    left.join(right, windows.Tumbling(1)).sink(ListSink(), name="out")
    async with Harness(flow) as h:
        await h.send("in", (Decimal("7.0"), numpy.int64(7)), (Decimal("0.1"), 0.1))
        await h.end()
        assert h.take("out") == [((7, 7), (7, 7))]


@pytest.mark.parametrize("key", FORMS, ids=type)
async def test_a_whole_number_picks_its_subtask(key):
    flow, stream = start()
    stream.partition_by(lambda key: key).map(str, name="map", parallelism=5).sink(ListSink())
    async with Harness(flow) as h:
        await h.send("in", key)
        assert [subtask.records_in for subtask in h.job.metrics().steps["map"].subtasks] == [0, 0, 1, 0, 0]
