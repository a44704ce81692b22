"""Small connectors, each with one fault that the contract checks must find."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from flowlet import Chunk, FlowError, Sink, Source, TransactionalSink
from flowlet.testing import check_sink, check_source

TIMEOUT = 3


class Log(Source):
    """A sound source over a list."""

    bounded = True

    def __init__(self, log):
        self.log = log

    def start(self, context):
        return context.positions.get("", 0)

    def chunk(self, at, limit):
        records = self.log[at : at + limit]
        return Chunk(records, at + len(records))

    async def read(self, context):
        at = self.start(context)
        while at < len(self.log) or not self.bounded:
            if at >= len(self.log):
                await self.wait()
                continue
            chunk = self.chunk(at, context.limit)
            at += len(chunk.records)
            yield chunk

    async def wait(self):
        await asyncio.sleep(0.001)


class RepeatsOne(Log):
    def start(self, context):
        return max(0, super().start(context) - 1)


class SkipsOne(Log):
    def start(self, context):
        return context.positions.get("", -1) + 1


class IgnoresTheLimit(Log):
    def chunk(self, at, limit):
        return super().chunk(at, 100)


class Shuffles(Log):
    def chunk(self, at, limit):
        chunk = super().chunk(at, limit)
        chunk.records.reverse()
        return chunk


class KeepsItsPlaceInMemory(Log):
    at = None

    def start(self, context):
        return super().start(context) if self.at is None else self.at

    def chunk(self, at, limit):
        chunk = super().chunk(at, limit)
        self.at = chunk.position
        return chunk


class DeletesAllThatItHasRead(Log):
    """Like a queue's client whose `commit` acknowledges more than the positions."""

    at = 0

    def start(self, context):
        return max(super().start(context), self.log.deleted)

    def chunk(self, at, limit):
        chunk = super().chunk(at, limit)
        self.at = chunk.position
        return chunk

    async def commit(self, positions):
        self.log.deleted = max(self.log.deleted, self.at)


class ResumesFromItsCommits(Log):
    def start(self, context):
        return self.log.deleted

    async def commit(self, positions):
        self.log.deleted = positions.get("", 0)


class Queue(list):
    deleted = 0


def check_log(kind, guarantee="exactly_once", **options):
    log = Queue()
    options.setdefault("bounded", kind.bounded)
    return check_source(lambda: kind(log), add=log.extend, guarantee=guarantee, **options)


@pytest.mark.parametrize(
    ("kind", "report"),
    [
        (RepeatsOne, "at 'stop and resume': 1 records are doubled"),
        (SkipsOne, r"records are missing, the first being \{'n': \d+\} \(never seen\)"),
        (IgnoresTheLimit, "a chunk has 100 records, but context.limit was at most 8"),
        (Shuffles, "came after"),
        (KeepsItsPlaceInMemory, "missing.*last seen at 'restart of the same object'"),
        (DeletesAllThatItHasRead, "missing.*last seen at 'crash after commit'"),
        (ResumesFromItsCommits, "at 'crash after commit'.*doubled"),
    ],
)
async def test_a_faulty_source_is_caught(kind, report):
    with pytest.raises(AssertionError, match=report):
        await check_log(kind)


async def test_a_source_that_repeats_records_passes_as_at_least_once():
    await check_log(ResumesFromItsCommits, "at_least_once", record=str)


async def test_a_source_that_ends_is_not_taken_for_an_unbounded_one():
    with pytest.raises(AssertionError, match="pass bounded=True"):
        await check_log(Log, bounded=False)


async def test_a_connector_that_should_fail_to_open_must_do_so_and_close_cleanly():
    class ClosesWhatItNeverOpened(Log):
        async def open(self, context):
            raise OSError("no such log")

        async def close(self):
            self.connection.close()

    with pytest.raises(AssertionError, match="at 'failure to open': the job started"):
        await check_log(Log, broken=lambda: Log([]))
    with pytest.raises(AssertionError, match=r"at 'failure to open': close\(\) raised AttributeError"):
        await check_log(Log, broken=lambda: ClosesWhatItNeverOpened([]))


class Target:
    def __init__(self):
        self.rows, self.marker = [], None
        self.taking = asyncio.Event()
        self.taking.set()

    @asynccontextmanager
    async def stall(self):
        self.taking.clear()
        yield
        self.taking.set()


class Appends(Sink):
    def __init__(self, target):
        self.target = target

    async def write(self, records):
        await self.target.taking.wait()
        self.target.rows += records


class ChangesRecords(Appends):
    async def write(self, records):
        await super().write([dict(record) for record in records])
        records[0].clear()


class WritesBackwards(Appends):
    async def write(self, records):
        await super().write(records[::-1])


class Marks(TransactionalSink):
    """A sound exactly-once sink."""

    def __init__(self, target):
        self.target = target

    def is_published(self, transaction):
        return transaction.is_published(self.target.marker)

    async def commit(self, transaction):
        if not self.is_published(transaction):
            self.target.rows += [record for batch in transaction.batches() for record in batch]
            await self.mark(transaction.marker)

    async def mark(self, marker):
        self.target.marker = marker


class IgnoresItsMarker(Marks):
    def is_published(self, transaction):
        return False


class KnowsOnlyTheLastMarker(Marks):
    def is_published(self, transaction):
        return transaction.marker == self.target.marker


class MarksAfterwards(Marks):
    async def mark(self, marker):
        await asyncio.sleep(0.001)
        await super().mark(marker)


class Eager(Marks):
    eager = True

    def is_published(self, transaction):
        return False


def check_target(kind, guarantee, stalls=False, **options):
    target = Target()
    stall = target.stall if stalls else None
    return check_sink(lambda: kind(target), read=lambda: target.rows, guarantee=guarantee, stall=stall, **options)


@pytest.mark.parametrize(
    ("kind", "guarantee", "report"),
    [
        (Appends, "exactly_once", "at 'crash before a checkpoint': 10 records are doubled"),
        (Eager, "exactly_once", "at 'crash before a checkpoint': 10 records are doubled"),
        (IgnoresItsMarker, "exactly_once", "doubled"),
        (KnowsOnlyTheLastMarker, "exactly_once", "at 'crash after commit'.*doubled"),
        (MarksAfterwards, "exactly_once", "at 'crash during commit'.*doubled"),
        (ChangesRecords, "at_least_once", r"the sink changed \{'n': 0\} to \{\}"),
        (WritesBackwards, "at_least_once", "came after"),
    ],
)
async def test_a_faulty_sink_is_caught(kind, guarantee, report):
    with pytest.raises(AssertionError, match=report):
        await check_target(kind, guarantee)


async def test_the_sinks_that_the_faulty_ones_derive_from_pass():
    await check_target(Marks, "exactly_once")
    await check_target(Appends, "at_least_once", stalls=True)


@pytest.mark.soak
async def test_faults_that_show_only_as_silence_are_caught_at_the_timeout():
    """They run side by side, since each takes the whole timeout."""
    released = False

    class StartsAtNowAndForgetsIt(Log):
        bounded = False

        async def open(self, context):
            self.first = context.positions.get("", len(self.log))

        def start(self, context):
            return self.first

    class FlushesInClose(Appends):
        held = ()

        async def write(self, records):
            self.held = [*self.held, *records]

        async def close(self):
            self.target.rows += self.held

    class IgnoresCancellation(Appends):
        async def write(self, records):
            while not (released or self.target.taking.is_set()):
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.01)
            self.target.rows += records

    try:
        late, buffered, stubborn = await asyncio.gather(
            check_log(StartsAtNowAndForgetsIt, timeout=TIMEOUT),
            check_target(FlushesInClose, "at_least_once", timeout=TIMEOUT),
            check_target(IgnoresCancellation, "at_least_once", stalls=True, timeout=TIMEOUT),
            return_exceptions=True,
        )
    finally:
        released = True
    assert "at 'stop and resume'" in str(late) and "had not yielded 10 of 10 records" in str(late)
    assert "1 records are missing" in str(buffered)
    assert "at 'stop while stuck'" in str(stubborn) and "ignore cancellation" in str(stubborn)


async def test_records_that_cannot_be_told_apart_are_refused():
    with pytest.raises(FlowError, match="a different record for each number"):
        await check_log(Log, record=lambda n: n % 7)


def test_the_checks_need_no_test_framework():
    code = "import sys, flowlet.testing; print('pytest' in sys.modules, 'unittest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False False\n"
