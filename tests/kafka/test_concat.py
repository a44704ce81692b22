"""A backfill from files, followed by a topic."""

import asyncio
import shutil

import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, StepError, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.kafka import KafkaSource
from flowlet.connectors.memory import Concat, ListSink
from tests.helpers import crash, read_json_lines, until, write_json_lines
from tests.kafka.flows import ON_ONE_BROKER, WATCHFUL, finish, reading

pytestmark = ON_ONE_BROKER

# In seconds, and in the middle of a window.
SEAM, END = 205, 400


def events(seconds):
    return [{"at": second} for second in seconds]


async def test_windows_span_the_seam_through_crashes_and_latest_leaves_no_gap(kafka, tmp_path):
    topic, history, output, late = await kafka.topic(partitions=2), tmp_path / "old", tmp_path / "out", ListSink()
    history.mkdir()
    for parity in (0, 1):
        write_json_lines(history / f"{parity}.jsonl", events(range(parity, SEAM, 2)))
    await kafka.write(topic, events(range(SEAM - 20, SEAM)))  # The files have these too.

    def build(hold_at):
        """A job that is stuck from the second `hold_at`, and an event that says so."""
        flow, stuck = Flow("backfill"), asyncio.Event()

        async def hold(event):
            if event["at"] >= hold_at:
                stuck.set()
                await asyncio.Event().wait()

        live = KafkaSource(kafka.address, topic, start="latest", config=WATCHFUL)
        source = Concat(JsonLinesSource(history / "*.jsonl"), live)
        stream = flow.source(source, name="in", time=EventTime("at", unit="s"))
        stream.for_each(hold, name="hold")
        tens = stream.window(windows.Tumbling(10))
        tens.late.sink(late)
        results = tens.aggregate(agg.Collect("at"), name="tens")
        results.map(lambda result: sorted(result.value)).sink(JsonLinesSink(output), name="out")
        return Job(flow, checkpoints=Checkpoints(tmp_path / "state", interval=0.02), batch_size=4, capacity=4), stuck

    for hold_at in (100, SEAM - 3, SEAM + 1, 300):
        job, stuck = build(hold_at)
        async with job:
            await stuck.wait()
            await job.checkpoint()
            await crash(job)
        if hold_at == 100:  # The job is down, in the middle of its backfill.
            for partition in (0, 1):
                await kafka.write(topic, events(range(SEAM + partition, END + 2, 2)), partition)

    assert read_json_lines(output)[:10] == [list(range(start, start + 10)) for start in range(0, 100, 10)]
    shutil.rmtree(history)
    job, _ = build(2 * END)
    async with job:
        await until(lambda: output.read_bytes().count(b"\n") >= END // 10)
    assert read_json_lines(output) == [list(range(start, start + 10)) for start in range(0, END, 10)]
    assert late.items == []


async def test_a_missing_topic_fails_the_start_and_not_the_end_of_the_backfill(kafka, tmp_path, monkeypatch):
    monkeypatch.setattr("flowlet.connectors.kafka.cluster._NEW_TOPIC_SECONDS", 0)
    history = JsonLinesSource(write_json_lines(tmp_path / "old.jsonl", events(range(10))))
    job, items = reading(Concat(history, KafkaSource(kafka.address, "no-such-topic")))
    with pytest.raises(StepError, match="no-such-topic"):
        await finish(job)
    assert items == []
