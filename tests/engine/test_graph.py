from functools import partial

import pytest

from flowlet import EventTime, Flow, FlowError, IngestionTime, Job, Retry, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink

from .flows import collect, own_time, start

MINUTE = windows.Tumbling(60)


async def coroutine(*arguments):
    pass


class AsyncCallable:
    async def __call__(self, record):
        pass


class AsyncAggregator(agg.Aggregator):
    create = result = list
    add = coroutine


def untimed(flow):
    return flow.source(IterableSource([]))


def names(flow):
    return list(Job(flow).metrics().steps)


MISTAKES = {
    "has no sink or table": lambda f, s: s.map(str),
    "two steps are named 'x'": lambda f, s: s.map(str, name="x").filter(bool, name="x"),
    "'map-1' sends failures to the dead letters": lambda f, s: collect(s.map(str, on_error="dead_letter")),
    "nothing consumes them": lambda f, s: (collect(s, on_error="dead_letter"), f.dead_letters.map(str)),
    "cycle.*'map-1' reads the dead letters": lambda f, s: collect(f.dead_letters.map(str, on_error="dead_letter")),
    "'window-1'.*needs a stream with time": lambda f, s: untimed(f).window(MINUTE).aggregate(agg.Count()),
    "give every source before it time": lambda f, s: s.union(untimed(f)).window(MINUTE).aggregate(agg.Count()),
    "a window that has no aggregate": lambda f, s: collect(s.window(MINUTE).late),
    "cannot be parallel": lambda f, s: s.window(MINUTE).aggregate(agg.Count(), parallelism=2),
    "same ListSink object": lambda f, s: (s.sink(sink := ListSink()), s.sink(sink)),
    "not a stream of the flow 'test'": lambda f, s: s.union(untimed(Flow("other"))),
    "wrap a list in IterableSource": lambda f, s: f.source([1]),
    "needs an iterable": lambda f, s: IterableSource(1),
    "not a flowlet.Sink": lambda f, s: s.sink(print),
    "time must be EventTime": lambda f, s: f.source(IterableSource([]), time="ts"),
    r"or IngestionTime\(\)": lambda f, s: s.assign_time(IngestionTime),
    "needs an assigner": lambda f, s: s.window(60).aggregate(agg.Count()),
    "needs an aggregator": lambda f, s: s.window(MINUTE).aggregate(agg.Count),
    "aggregator's methods plain": lambda f, s: s.window(MINUTE).aggregate(AsyncAggregator()),
    "at least one millisecond": lambda f, s: s.window(windows.Tumbling(0)).aggregate(agg.Count()),
    "size must be a timedelta or a number": lambda f, s: windows.Tumbling("1h"),
    "at least one name=aggregator": lambda f, s: agg.Fields(),
    "Fields' n needs an aggregator": lambda f, s: agg.Fields(n=len),
    "'map-1': map needs a function": lambda f, s: s.map(None),
    "filter needs a function, not True": lambda f, s: s.filter(True),
    "map has no option 'paralelism'": lambda f, s: s.map(str, paralelism=2),
    "chain must be one of": lambda f, s: s.map(str, chain=False),
    "on_error must be one of": lambda f, s: s.map(str, on_error="ignore"),
    "parallelism must be a whole number": lambda f, s: s.map(str, parallelism=0),
    "parallelism can be at most 128": lambda f, s: s.map(str, parallelism=129),
    "map step's name": lambda f, s: s.map(str, name=""),
    "flow's name": lambda f, s: Flow(None),
    "retry must be Retry": lambda f, s: collect(s, retry=3),
    "Retry's attempts": lambda f, s: Retry(0),
    "needs an exception class": lambda f, s: Retry(2, on=ValueError()),
    "unit must be one of": lambda f, s: EventTime("ts", unit="seconds"),
    "delay must not be negative": lambda f, s: EventTime("ts", delay=-1),
    "idle_after must be a timedelta": lambda f, s: EventTime("ts", idle_after=float("nan")),
    "max_future is out of range": lambda f, s: EventTime("ts", max_future=float("inf")),
    "batch_size must be": lambda f, s: (collect(s), Job(f, batch_size=0)),
    "capacity must be": lambda f, s: (collect(s), Job(f, capacity=1.5)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_before_the_job_starts(message):
    flow, stream = start(time=own_time())
    with pytest.raises(FlowError, match=message):
        MISTAKES[message](flow, stream)
        Job(flow)


@pytest.mark.parametrize("fn", [coroutine, partial(coroutine, 1), AsyncCallable()], ids=["def", "partial", "object"])
@pytest.mark.parametrize("step", ["map", "filter", "flat_map", "map_batch", "key_by", "partition_by", "stateful_map"])
def test_an_async_function_is_refused(step, fn):
    with pytest.raises(FlowError, match=f"{step} cannot await"):
        getattr(start()[1].key_by(0), step)(fn)


@pytest.mark.parametrize("branches", [[], "ab", ["a", "a"], [1, "1"], [1, True], [["a"]], 2, None], ids=repr)
def test_split_needs_distinct_names(branches):
    with pytest.raises(FlowError, match="distinct names"):
        start()[1].split(0, branches)


def test_a_step_is_named_after_its_kind_and_rank():
    flow, stream = start(time=own_time())
    collect(stream.map(str).map(str, name="named").map(str).key_by(0).window(MINUTE).aggregate(agg.Count()))
    assert names(flow) == ["source-1", "map-1", "named", "map-3", "key_by-1", "window-1", "sink-1"]


def test_a_default_name_gives_way_to_a_chosen_one():
    flow, stream = start()
    collect(stream.map(str).map(str, name="map-1"))
    assert names(flow) == ["source-1", "map-2", "map-1", "sink-1"]


@pytest.mark.parametrize("sink_comes_first", [True, False])
def test_a_step_can_be_named_dead_letters(sink_comes_first):
    flow, stream = start()
    collect(stream if sink_comes_first else flow.dead_letters, name="dead_letters")
    collect(flow.dead_letters)
    assert Job(flow).metrics().steps["dead_letters"].kind == "sink"


def test_a_refused_step_leaves_nothing_in_the_flow():
    flow, stream = start()
    with pytest.raises(FlowError):
        stream.map(coroutine)
    collect(stream.map(str))
    assert names(flow) == ["source-1", "map-1", "sink-1"]
