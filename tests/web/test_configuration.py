"""The configuration has every option of every step. A new step, or a new option of one, fails here until it has."""

import inspect
from dataclasses import dataclass
from datetime import timedelta

import polars as pl
import pytest

from flowlet import TTL, EventTime, Flow, IngestionTime, Job, Retry, agg, field, triggers, windows
from flowlet.api.connected import ConnectedStreams
from flowlet.api.keyed import KeyedConnectedStreams, KeyedStream
from flowlet.api.steps import StepOptions
from flowlet.api.stream import Stream
from flowlet.api.table import GroupedTable, Table
from flowlet.api.windowed import WindowedStream, WindowOptions
from flowlet.connectors.files import JsonLinesSource
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.job.job import control_of
from flowlet.operators.stored_values import MIGRATING_KINDS
from flowlet.web.configuration import configuration

OWNERS = Flow, Stream, KeyedStream, WindowedStream, Table, GroupedTable, ConnectedStreams, KeyedConnectedStreams
# These are inputs, connectors, or the catch-alls for options.
NO_OPTIONS = {"self", "other", "others", "table", "source", "sink", "options", "named"}
STEPS = [
    (owner, name)
    for owner in OWNERS
    for name, method in inspect.getmembers(owner, inspect.isfunction)
    if not name.startswith("_") and name not in ("window", "run")
    if {"options", "named"} & inspect.signature(method).parameters.keys()
]


@dataclass
class Order:
    n: int


class Function:
    async def on_record(self, record, ctx): ...
    async def on_other(self, record, ctx): ...


def source_of(flow, **options):
    return flow.source(JsonLinesSource("unread.jsonl", type=Order), **{"time": IngestionTime()} | options)


def settings_of(flow):
    source_of(flow).sink(ListSink())
    return {step["name"]: step for step in configuration(control_of(Job(flow)))["steps"]}


@pytest.mark.parametrize(("owner", "name"), STEPS, ids=lambda each: getattr(each, "__name__", each))
def test_each_parameter_of_a_step_is_shown(owner, name):
    stream = source_of(flow := Flow("all"))
    keyed = stream.key_by("n")
    table = keyed.aggregate(agg.Count())
    subjects = [flow, stream, keyed, keyed.window(windows.Tumbling(1)), table, table.group_by("key")]
    subject = dict(zip(OWNERS, [*subjects, stream.connect(stream), keyed.connect(keyed)], strict=True))[owner]
    required = {
        "fn": Function() if name == "process" else max,
        "other": table if owner is Table else keyed,
        "source": IterableSource([]),
        "sink": ListSink(),
        "table": table,
        "aggregator": agg.Count(),
        "time": IngestionTime(),
        "window": windows.Tumbling(1),
        "names": ["a", "b"],
        **dict.fromkeys(("within", "lower", "upper"), 1),
    }
    parameters = inspect.signature(method := getattr(subject, name)).parameters
    given = {n: required[n] for n, each in parameters.items() if n in required and each.default is each.empty}
    method(*[pl.col("n")] * ("exprs" in parameters), **given, name="it")
    steps = settings_of(flow)
    shown = steps["it"]["options"] | steps.get("it windows", {}).get("options", {})
    wanted = (parameters.keys() - NO_OPTIONS) | (StepOptions.__optional_keys__ - {"name", "migrate"})
    wanted |= {"assigner", *WindowOptions.__optional_keys__} if owner is WindowedStream else set()
    wanted |= {"migrate"} if steps["it"]["kind"] in MIGRATING_KINDS else set()
    assert wanted - shown.keys() == set()


def test_each_parameter_of_an_options_object_is_shown_in_seconds():
    flow, time = Flow("objects"), EventTime(field("n", "real"), delay=timedelta(minutes=1), tz="Asia/Tokyo")
    keyed, retry, ttl = source_of(flow, time=time, name="in").key_by("n"), Retry(3, on=OSError), TTL(timedelta(days=1))
    keyed.map_async(Function().on_record, concurrency=7, retry=retry, name="call").stateful_map(max, ttl, name="keep")
    objects = [("in", "time", time), ("call", "retry", retry), ("keep", "ttl", ttl)]
    assigners = [windows.Tumbling(2), windows.Sliding(2, 1), windows.Session(2), windows.Calendar("day", str)]
    assigners += [windows.Count(2), windows.Global()]
    firings = [triggers.OnWatermark(), triggers.Count(2), triggers.Every(2)]
    assert {type(each).__name__ for each in assigners + firings} == {*windows.__all__, *triggers.__all__}
    for number, (assigner, trigger) in enumerate(zip(assigners, firings + [None] * 3, strict=True)):
        keyed.window(assigner, trigger=trigger).aggregate(agg.Count(), name=str(number))
        objects += [(str(number), "assigner", assigner), (str(number), "trigger", trigger or firings[0])]
    steps = {name: step["options"] for name, step in settings_of(flow).items()}
    for step, option, value in objects:
        assert steps[step][option].keys() == {"type", *inspect.signature(type(value)).parameters}, value
    assert [steps["in"]["time"][name] for name in ("fn", "delay", "tz")] == [["n", "real"], 60, "Asia/Tokyo"]
    assert [steps["call"]["concurrency"], steps["call"]["per_key"], steps["call"]["retry"]["on"]] == [7, 1, ["OSError"]]
    assert (steps["keep"]["ttl"]["duration"], steps["3"]["assigner"]["tz"]) == (86_400, "str")


def test_a_quantile_shows_its_q_and_the_settings_keep_the_shape_that_programs_know():
    keyed = source_of(flow := Flow("kept"), time=EventTime("n", delay=1), name="in").key_by("n")
    keyed.map_async(Function().on_record, retry=Retry(3), name="call")
    keyed.window(windows.Tumbling(2)).aggregate(agg.Quantile(0.99, "n"), name="one")
    keyed.aggregate(agg.Fields(median=agg.Quantile(0.5, "n")), name="nested")
    steps = settings_of(flow)
    assert steps["one"]["options"]["aggregator"] == {"type": "Quantile", "of": "n", "q": 0.99}
    assert steps["nested"]["options"]["aggregator"]["of"]["median"]["q"] == 0.5
    assert steps["in"]["settings"]["event_time"] == {"delay_ms": 1000, "idle_after_ms": None, "max_future_ms": None}
    assert steps["call"]["settings"]["retry"]["attempts"] == 3
    assert steps["one"]["settings"].items() >= {"window": "Tumbling", "size_ms": 2000, "aggregator": "Quantile"}.items()
