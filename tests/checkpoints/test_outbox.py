"""Exactly-once output: staged, stored, published, confirmed."""

import shutil

import pytest

from flowlet import MarkerError, Retry, StepError
from flowlet.connectors.memory import IterableSource
from flowlet.delivery.outbox import FORCES_CHECKPOINT_BYTES, LIMIT_BYTES
from tests.checkpoints.parts import Marked, at_rest, finish, job_in, piped
from tests.helpers import Scripted, crash, until


async def publish(directory, source, sink, record):
    source.add(record)
    async with job_in(directory, piped(source, sink)) as job:
        await at_rest(job)


async def test_output_is_published_only_once_it_is_durable(tmp_path):
    source, sink = Scripted(), Marked()
    source.add(1, 2)
    async with job_in(tmp_path, piped(source, sink)) as job:
        await at_rest(job)
        assert sink.items == []
        await job.checkpoint()
        await until(lambda: sink.items == [1, 2])
        marker = sink.marker
        await job.checkpoint()
    assert sink.marker == marker  # An interval without output is no transaction.


@pytest.mark.parametrize("stuck", ["before", "after"])
async def test_a_stuck_commit_holds_up_no_checkpoint_and_a_restart_publishes_once(tmp_path, stuck):
    source, sink = Scripted(), Marked()
    getattr(sink, stuck).clear()
    async with job_in(tmp_path, piped(source, sink)) as job:
        for record in range(3):
            source.add(record)
            await at_rest(job)
            await job.checkpoint()
        await crash(job)
    getattr(sink, stuck).set()
    async with job:  # All three are published, and no checkpoint learns of it.
        await until(lambda: len(sink.items) == 3)
        await crash(job)
    source.add(3)
    source.end()
    await finish(job)
    assert sink.items == [0, 1, 2, 3]


@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_a_growing_outbox_forces_checkpoints_and_a_full_one_is_backpressure(tmp_path, mode):
    size, read, sink = FORCES_CHECKPOINT_BYTES // 4, [], Marked()
    source = IterableSource(read.append(n) or bytes([n]) * size for n in range(24))
    sink.before.clear()
    async with job_in(tmp_path, piped(source, sink), mode=mode, batch_size=1, capacity=1) as job:
        await until(lambda: job._supervisor.observer.checkpoints.completed and len(read) >= LIMIT_BYTES // size)
        await at_rest(job)
        assert len(read) <= LIMIT_BYTES // size + 3
        sink.before.set()
        await job.wait()
    assert [record[0] for record in sink.items] == list(range(24))


async def test_a_commit_that_fails_after_publishing_is_retried_without_doubling(tmp_path):
    class LosesItsReply(Marked):
        replies = 0

        async def commit(self, transaction):
            await super().commit(transaction)
            self.replies += 1
            if self.replies == 1:
                raise ConnectionError

    sink = LosesItsReply()
    await finish(job_in(tmp_path, piped(IterableSource([1, 2]), sink, retry=Retry(2, backoff=0))))
    assert (sink.items, sink.replies) == ([1, 2], 2)


@pytest.mark.parametrize(
    ("accident", "message"),
    [
        ("target wiped", "no marker"),
        ("target restored", "behind"),
        ("state wiped", "another state directory"),
        ("state restored", "ahead"),
    ],
)
async def test_a_marker_that_does_not_fit_the_state_fails_the_start(tmp_path, accident, message):
    source, sink, directory = Scripted(), Marked(), tmp_path / "state"
    await publish(directory, source, sink, 1)
    old_marker, old_state = sink.marker, shutil.copytree(directory, tmp_path / "copy")
    await publish(directory, source, sink, 2)
    sink.marker = {"target wiped": None, "target restored": old_marker}.get(accident, sink.marker)
    directory = {"state wiped": tmp_path / "new", "state restored": old_state}.get(accident, directory)
    with pytest.raises(StepError, match=message) as raised:
        await publish(directory, source, sink, 3)
    assert isinstance(raised.value.__cause__, MarkerError)
    assert sink.items == [1, 2]


async def test_a_finished_job_completes_its_pending_commit_and_reads_nothing(tmp_path, caplog):
    caplog.set_level("INFO", "flowlet")
    sink = Marked()
    sink.before.clear()
    async with job_in(tmp_path, piped(IterableSource([1, 2]), sink)) as job:
        await until(lambda: job._supervisor.observer.checkpoints.completed)
        await crash(job)
    sink.before.set()
    for _ in range(2):
        job = await finish(job_in(tmp_path, piped(IterableSource([1, 2, 3]), sink)))
        assert (job.status, sink.items) == ("finished", [1, 2])
    assert caplog.text.count("has already finished") == 2
