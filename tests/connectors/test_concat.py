import asyncio
import math

import pytest

from flowlet import Checkpoints, Chunk, EventTime, Flow, FlowError, Job, StateError, StepError, agg, windows
from flowlet.connectors.app import Inbox
from flowlet.connectors.memory import Concat, IterableSource, ListSink
from flowlet.testing import check_source
from tests.helpers import Scripted, crash, until

SECONDS = EventTime(lambda second: second, unit="s")


class Watched(Scripted):
    def __init__(self, *chunks, splits=(), ended=False):
        super().__init__(*chunks, splits=splits)
        self.ended = ended
        self.calls, self.commits, self.statuses = [], [], []

    def on_status(self, status, failure):
        self.statuses.append(status)

    async def open(self, context):
        self.calls.append("open")
        await super().open(context)

    async def commit(self, positions):
        self.commits.append(dict(positions))

    async def close_for_job(self):
        self.calls.append("close")


class Unreachable(Watched):
    async def open(self, context):
        await super().open(context)
        raise OSError("no route")


def copying(source, state=None):
    flow, sink = Flow("concat"), ListSink()
    flow.source(source, name="in").sink(sink)
    return Job(flow, checkpoints=state and Checkpoints(state, interval=None)), sink.items


def tens(source, state=None, time=SECONDS, **options):
    """A job, its windows of ten seconds, and its late records."""
    flow, out, late = Flow("concat"), ListSink(), ListSink()
    windowed = flow.source(source, name="in", time=time).window(windows.Tumbling(10))
    windowed.aggregate(agg.Collect(), name="tens").map("value").sink(out)
    windowed.late.sink(late)
    return Job(flow, checkpoints=state and Checkpoints(state, interval=None), **options), out.items, late.items


async def test_nested_concats_are_exactly_once_with_seams_all_along_the_input():
    items = []

    def make():
        parts = [IterableSource(items[start : start + 25]) for start in range(0, len(items), 25)]
        while len(parts) > 1:
            parts = [*map(Concat, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
        return parts[0]

    def broken():
        return Concat(IterableSource([1]), Unreachable())

    await check_source(make, add=items.extend, guarantee="exactly_once", bounded=True, broken=broken)


async def test_a_window_spans_the_seam_and_the_backfill_fires_its_windows_while_the_live_half_is_quiet():
    live = Scripted(splits=["a", "b"])
    job, out, late = tens(Concat(IterableSource([1, 12, 21]), live))
    async with job:
        await until(lambda: out == [[1], [12]])
        live.add(22, 45, split="a")
        live.add(23, 31, split="b")
        await until(lambda: len(out) == 3)
    assert (out[2], late) == ([21, 22, 23], [])


async def test_the_backfill_of_an_earlier_run_does_not_hold_the_watermark_back(tmp_path):
    job, _, _ = tens(Concat(Watched(Chunk([1], split="old")), Scripted()), tmp_path)
    async with job:
        await until(lambda: job.metrics().steps["in"].records_out == 1)
    job, out, _ = tens(Concat(Watched(Chunk([1], split="old"), ended=True), Scripted(Chunk([2, 10]))), tmp_path)
    async with job:
        await until(lambda: out)
    assert out == [[1, 2]]


@pytest.mark.parametrize("chunks", range(8))
async def test_a_crash_at_any_chunk_around_the_seam_changes_no_window(tmp_path, chunks):
    """The live half's splits have the backfill's names, and one of them is far ahead of the other."""

    class Interrupted(Concat):
        def __init__(self, left):
            super().__init__(*halves())
            self.left = left

        async def read(self, context):
            async for chunk in super().read(context):
                if not self.left:
                    reached.set()
                    await asyncio.Event().wait()
                self.left -= 1
                yield chunk

    def halves():
        first = Watched(Chunk([1, 11], split="a"), Chunk([2, 12], split="b"), splits="ab", ended=True)
        return first, Watched(Chunk([13, 35], split="a"), Chunk([14, 21], split="b"), splits="ab", ended=True)

    reached = asyncio.Event()
    job, before, _ = tens(Interrupted(chunks), tmp_path)
    async with job:
        await reached.wait()
        await job.checkpoint()
        await crash(job)
    job, after, late = tens(Interrupted(math.inf), tmp_path)
    async with job:
        await job.wait()
    assert set(map(tuple, before + after)) == {(1, 2), (11, 12, 13, 14), (21,), (35,)}
    assert late == []


async def test_each_half_commits_its_own_positions_and_the_first_is_let_go_after_the_seam(tmp_path):
    first, then = Watched(Chunk([1]), Chunk([2])), Watched(Chunk([3]))
    job, items = copying(Concat(first, then), tmp_path)
    async with job:
        await until(lambda: items == [1, 2])
        then.context.set_position("start", 0)
        first.context.set_position("gone", 0)
        first.context.forget_split("gone")
        await job.checkpoint()
        await until(lambda: first.commits)
        assert (first.commits, then.commits, first.calls) == ([{"": 2}], [{"start": 0}], ["open"])
        first.end()
        await until(lambda: first.calls == ["open", "close"] and items == [1, 2, 3])
    assert (first.commits[-1], then.commits[-1]) == ({"": 2}, {"start": 0, "": 1})
    assert first.calls == then.calls == ["open", "close"]
    assert first.statuses == then.statuses == ["starting", "running", "stopping", "stopped"]

    first, then = Unreachable(), Watched(Chunk([3]), Chunk([4]))
    job, items = copying(Concat(first, then), tmp_path)
    async with job:
        await until(lambda: items)
    assert (items, first.calls) == ([4], [])


async def test_without_checkpoints_the_first_half_is_closed_at_the_seam():
    first = Watched(Chunk([1]), ended=True)
    job, items = copying(Concat(first, Scripted(Chunk([2]))))
    async with job:
        await until(lambda: items == [1, 2])
        assert first.calls == ["open", "close"]
    assert first.calls == ["open", "close"]


async def test_a_live_half_that_cannot_open_fails_the_start():
    first, then = Watched(Chunk([1])), Unreachable()
    job, items = copying(Concat(first, then))
    with pytest.raises(StepError, match="no route"):
        await job.__aenter__()
    assert (items, first.calls, then.calls) == ([], [], ["open", "close"])


async def test_a_half_that_refuses_the_job_leaves_the_other_free():
    taken, free = Inbox(), Inbox()
    async with copying(taken)[0]:
        with pytest.raises(StepError, match="already the source of a running job"):
            await copying(Concat(free, taken))[0].__aenter__()
    async with copying(free)[0] as job:
        assert job.status == "running"


async def test_a_problem_of_either_half_makes_the_job_unhealthy():
    first, then = Scripted(), Scripted()
    async with copying(Concat(first, then))[0] as job:
        assert job.problems == {}
        then.problem = "the broker is down"
        assert job.problems == {"in": "the broker is down"}
        first.problem = "the disk is gone"
        assert job.problems == {"in": "the disk is gone; the broker is down"}


async def test_sends_to_an_inbox_wait_for_the_backfill_and_a_stop_does_not_end_the_stream(tmp_path):
    first, inbox = Scripted(Chunk([1])), Inbox()
    job, items = copying(Concat(first, inbox), tmp_path)
    async with job:
        sending = asyncio.create_task(inbox.send(3))
        first.add(2)
        first.end()
        await sending
    async with job:
        await inbox.send(4)
    assert items == [1, 2, 3, 4]


async def test_a_preload_ends_at_the_present_end_of_the_live_half():
    first, then = Scripted(Chunk(["old"])), Scripted()
    flow, sink = Flow("concat"), ListSink()
    flow.source(Concat(first, then), preload=True).union(flow.source(IterableSource(["event"]))).sink(sink)
    async with Job(flow):
        then.context.report_backlog({"": 0})
        first.context.report_backlog({"": 1})
        await until(lambda: sink.items)
        first.context.report_backlog({"": 0})
        then.context.report_backlog({"": 1})
        first.add("older")
        first.end()
        then.add("new")
        await until(lambda: "new" in sink.items)
        assert "event" not in sink.items
        then.context.report_backlog({"": 0})
        await until(lambda: "event" in sink.items)


async def test_the_halves_own_timestamps_and_watermarks_serve():
    class Own(Watched):
        own_watermarks = True

    first = Own(Chunk(["a", "b"], timestamps=[25_000, 1000]), ended=True)
    then = Own(Chunk(["c"], timestamps=[2000], watermark_ms=10_000))
    job, out, late = tens(Concat(first, then), time=EventTime())
    async with job:
        await until(lambda: out)
    assert (out, late) == ([["b", "c"]], [])
    with pytest.raises(FlowError, match="Own, which has own_watermarks, and Scripted, which has not"):
        Concat(Scripted(), Own())


async def test_a_half_that_has_a_position_cannot_become_another_kind_of_source(tmp_path):
    job, items = copying(Concat(Scripted(Chunk([1])), Inbox()), tmp_path)
    async with job:
        await until(lambda: items)
    with pytest.raises(StateError, match="`first` has changed from Scripted to IterableSource"):
        await copying(Concat(IterableSource([]), Scripted()), tmp_path)[0].__aenter__()


def test_concat_needs_two_distinct_sources_and_describes_both():
    source = IterableSource([])
    with pytest.raises(FlowError, match="two sources, not list"):
        Concat([1], source)
    with pytest.raises(FlowError, match="the same source object twice"):
        Concat(source, Concat(Inbox(), source))
    assert Concat(source, Inbox()).describe() == {
        "first": {"source": "IterableSource", "items": "list"},
        "then": {"source": "Inbox", "confirm_timeout": 10},
    }
