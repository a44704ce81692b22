"""No record is so deep that it fails every checkpoint."""

import json
import threading
from copy import deepcopy
from dataclasses import dataclass

import pytest

from flowlet import Checkpoints, Flow, Job, StepError
from flowlet.connectors.files import CsvSink, JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.state import codec
from tests.helpers import Gated, crash, until


@dataclass(slots=True)
class Link:
    next: object


class Locked:
    def __init__(self, inner):
        self.inner, self.lock = inner, threading.Lock()

    def __reduce__(self):
        return Locked, (self.inner,)


class Endless:
    def __reduce__(self):
        return Link, (Endless(),)


KINDS = {
    "list": (lambda inner: [inner], lambda outer: outer[0]),
    "tuple": (lambda inner: (inner,), lambda outer: outer[0]),
    "dict": (lambda inner: {"a": inner, "b": []}, lambda outer: outer["a"]),
    "dataclass": (Link, lambda outer: outer.next),
    "own pickling": (Locked, lambda outer: outer.inner),
}


async def after_a_crash_in_flight(state, build):
    """What the sink gets once its first batch has been through a checkpoint."""
    for crashing in (True, False):
        flow, sink = Flow("deep"), Gated()
        build(flow).sink(sink, name="out")
        async with Job(flow, checkpoints=Checkpoints(state)) as job:
            if crashing:
                await until(lambda sink=sink: sink.calls)
                await job.checkpoint()
                await crash(job)
            else:
                sink.gate.set()
                await job.wait()
    return sink.items


@pytest.mark.parametrize("kind", KINDS)
async def test_what_a_program_nests_past_the_recursion_limit_comes_back_from_a_checkpoint(tmp_path, kind):
    wrap, unwrap = KINDS[kind]
    record = "core"
    for _ in range(2000):
        record = wrap(record)
    [restored] = await after_a_crash_in_flight(tmp_path, lambda flow: flow.source(IterableSource([record])))
    assert restored is not record
    for _ in range(2000):
        restored = unwrap(restored)
    assert restored == "core"


@pytest.mark.parametrize("ends", [("[", "]"), ('{"a":', "}")])
async def test_a_line_at_the_limit_goes_everywhere_and_one_past_it_follows_on_error(tmp_path, ends):
    within, past = (f'{{"v":{ends[0] * levels}1{ends[1] * levels}}}' for levels in (199, 500))
    (tmp_path / "in").write_text(f"{past}\n{within}\n")

    def build(flow):
        records = flow.source(JsonLinesSource(tmp_path / "in"), on_error="dead_letter")
        kept = records.key_by(len).stateful_map(lambda _, record: (record, deepcopy(record)))
        kept.sink(JsonLinesSink(tmp_path / "out"))
        kept.sink(CsvSink(tmp_path / "csv"))
        kept.map(int, on_error="dead_letter").sink(ListSink())
        flow.dead_letters.sink(JsonLinesSink(tmp_path / "dead"))
        return kept

    assert await after_a_crash_in_flight(tmp_path / "state", build) == [json.loads(within)]
    assert (tmp_path / "out").read_text() == within + "\n"
    assert (tmp_path / "csv").read_text().count(ends[1]) == 199
    letters = [json.loads(line)["record"] for line in (tmp_path / "dead").read_text().splitlines()]
    assert sorted(letters, key=lambda record: isinstance(record, str)) == [json.loads(within), past]


def test_a_value_that_cannot_be_stored_for_its_depth_names_the_limit():
    with pytest.raises(StepError, match=r"'keep'.*nested too deeply.*limit of \d+ levels"):
        codec.encode([Endless()], "keep", "state")
