"""Calendar windows on frames."""

from random import Random

import pytest

from flowlet import EventTime, agg, windows
from flowlet.frames.partials import SlicedFrame
from tests.frames.parts import Pieces, output
from tests.windows.test_calendar import DAY, at


@pytest.mark.parametrize(("unit", "by_key"), [("day", False), ("month", False), ("day", True)])
async def test_frames_give_what_rows_do_and_are_aggregated_as_columns_if_the_zone_is_fixed(unit, by_key, monkeypatch):
    random, calls, partials = Random(0), [], SlicedFrame.partials
    monkeypatch.setattr(SlicedFrame, "partials", lambda *given: calls.append(None) or partials(*given))
    times = [at("2011-09-01") + n * DAY // 10 - random.randrange(3 * DAY) for n in range(2000)]
    table = {"ts": times, "key": [n % 3 for n in range(2000)], "n": range(2000)}

    def build(stream):
        days = stream.key_by("key").window(
            windows.Calendar(unit, (lambda key: "Pacific/Apia") if by_key else "Pacific/Apia")
        )
        sums = days.aggregate(agg.Sum("n")).map(lambda r: (r.key, str(r.start), str(r.end), r.value))
        return sums.union(days.late.map("n"))

    time = EventTime("ts", unit="ms", delay=DAY / 1000)
    frames, rows = [await output(Pieces(table, as_rows=as_rows), build, time=time) for as_rows in (None, True)]
    assert sorted(frames, key=repr) == sorted(rows, key=repr)
    assert {type(each) for each in rows} == {tuple, int}
    assert bool(calls) != by_key
