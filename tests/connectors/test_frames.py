"""Data frames on their way into a flow, and window results on their way into one."""

import dataclasses
import pickle
from datetime import timedelta, timezone

import pandas
import pytest

from flowlet import EventTime, Flow, FlowError, StepError, WindowResult, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink

EAST = timezone(timedelta(hours=2))
PUBLIC = ["key", "value", "start_ms", "end_ms", "timing", "retracted"]


class Orders(pandas.DataFrame):
    pass


@pytest.mark.parametrize("kind", [pandas.DataFrame, Orders])
def test_a_frame_is_refused_with_the_call_that_gives_its_rows(kind):
    with pytest.raises(FlowError, match=r'pandas DataFrame.*IterableSource\(frame.to_dict\("records"\)\)'):
        IterableSource(kind({"user": ["ann"]}))


@pytest.mark.parametrize("step", ["flat_map", "map_batch"])
async def test_a_function_that_returns_a_frame_fails_with_the_same_advice(step):
    flow = Flow("test")
    getattr(flow.source(IterableSource([1])), step)(lambda _: pandas.DataFrame({"user": ["ann"]})).sink(ListSink())
    with pytest.raises(StepError, match=r'pandas DataFrame.*return frame.to_dict\("records"\)'):
        await flow.run()


@pytest.mark.parametrize("items", ["ab", {"a": 1, "b": 2}, pandas.Series(["a", "b"])], ids=type)
async def test_other_iterables_give_what_a_loop_gives(items):
    flow, out = Flow("test"), ListSink()
    flow.source(IterableSource(items)).sink(out)
    await flow.run()
    assert out.items == ["a", "b"]


async def test_a_frame_of_window_results_has_only_public_columns():
    flow, out = Flow("test"), ListSink()
    rows = pandas.DataFrame({"user": ["ann"], "ts": [5]}).to_dict("records")
    users = flow.source(IterableSource(rows), time=EventTime("ts", unit="s")).key_by("user")
    users.window(windows.Tumbling(60, tz=EAST)).aggregate(agg.Count()).sink(out)
    await flow.run()
    assert list(pandas.DataFrame(out.items)) == list(dataclasses.asdict(out.items[0])) == PUBLIC
    assert out.items[0].start.tzinfo == EAST


def test_a_copy_of_a_window_result_keeps_its_zone():
    result = WindowResult("ann", 1, 0, 10, "late", True, EAST)
    assert result.__reduce__() == (WindowResult, ("ann", 1, 0, 10, "late", True, EAST))
    for copy in (pickle.loads(pickle.dumps(result)), dataclasses.replace(result, value=1)):
        assert (copy, copy.end.tzinfo) == (result, EAST)


def test_a_dataclass_may_extend_a_window_result():
    @dataclasses.dataclass
    class Labelled(WindowResult):
        label: str = ""

    assert Labelled("ann", 1, 0, 10, label="first").end.microsecond == 10_000
