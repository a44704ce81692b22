"""Frames under credit and checkpoints."""

import pickletools

import polars as pl
import pytest

from flowlet import Flow, Job, StateError
from flowlet.core.frame import Frame, batch_from_stored
from flowlet.state import codec
from tests.checkpoints.parts import at_rest, finish, job_in
from tests.frames.parts import Pieces
from tests.helpers import Gated, crash

TABLE = {"a": range(5000), "b": ["text"] * 5000}


def selecting(sink, *names, on_error="fail"):
    flow = Flow("test", on_error=on_error)
    flow.source(Pieces(TABLE, [100])).select(*names).sink(sink, name="out")
    if on_error == "dead_letter":
        flow.dead_letters.for_each(print)
    return flow


async def stuck(directory, **options):
    async with job_in(directory, selecting(Gated(), "a", **options)) as job:
        await at_rest(job)
        await job.checkpoint()
        metrics = job.metrics()
        await crash(job)
    return metrics


def open_sink():
    (sink := Gated()).gate.set()
    return sink


async def test_a_stuck_sink_stops_the_source_and_its_frames_outlive_a_crash(tmp_path):
    assert 100 < (await stuck(tmp_path)).steps["out"].queued < 32 * 25
    await finish(job_in(tmp_path, selecting(sink := open_sink(), "a", on_error="dead_letter")))
    assert sink.items == [{"a": number} for number in range(5000)]


async def test_a_flow_that_needs_a_column_which_records_in_flight_lack_is_refused(tmp_path):
    await stuck(tmp_path)
    await stuck(tmp_path, on_error="dead_letter")  # It reads all columns, but the first records are still there.
    with pytest.raises(StateError, match=r"has read only the columns \['a'\], and the flow now needs \['b'\]"):
        await finish(job_in(tmp_path, selecting(open_sink(), "a", "b")))
    async with job_in(tmp_path, selecting(sink := open_sink(), "a")) as job:
        await job.stop()
    await finish(job_in(tmp_path, selecting(sink, "a", "b")))
    assert [row["a"] for row in sink.items] == list(range(5000))


async def test_wide_frames_are_bounded_by_bytes():
    flow = Flow("test")
    flow.source(Pieces({"text": ["x" * 1000] * 9000}, [100])).sink(Gated(), name="out")
    async with Job(flow, capacity_bytes=500_000) as job:
        await at_rest(job)
        assert 100 <= job.metrics().steps["out"].queued <= 700
        await crash(job)


def test_a_stored_frame_names_no_class_and_holds_only_its_own_rows():
    whole = pl.DataFrame(
        {"text": [f"{number:100}" for number in range(5000)], "kind": pl.Series(["a"] * 5000, dtype=pl.Categorical)}
    )
    frame = Frame(whole, pl.Series(range(5000)), whole["kind"], pl.Series(range(5000))).part(7, 10)
    data = codec.encode(frame.to_stored(), "step", "records")
    assert len(data) < 5000 and not any("GLOBAL" in code.name for code, _, _ in pickletools.genops(data))
    assert batch_from_stored(codec.decode(data, "step")).rows().columns == frame.rows().columns
