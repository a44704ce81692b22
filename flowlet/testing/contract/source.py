"""Reads one input through stops and crashes, and compares what the checkpoints kept with what went in."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from statistics import median_low
from typing import Any, Literal, get_args

from flowlet.api.flow import Flow
from flowlet.core.errors import FlowError, type_name
from flowlet.core.frame import Frame
from flowlet.core.options import require_choice
from flowlet.core.sink import Sink, Transaction, TransactionalSink
from flowlet.core.source import Chunk, Source
from flowlet.core.times import Duration, to_datetime
from flowlet.core.typevars import T

from .division import Division
from .probes import Gate, Planned, SourceProbe, records_in
from .trial import BATCH_SIZE, Trial, call, numbered

Guarantee = Literal["exactly_once", "at_least_once", "not_resumable"]

# More than the job's channels hold.
_FLOOD_PORTIONS = 8
_ROUNDS_WITHOUT_CREDIT = 5


async def check_source(
    make: Callable[[], Source[T]],
    *,
    add: Callable[[list[T]], object],
    guarantee: Guarantee,
    bounded: bool = False,
    record: Callable[[int], T] = numbered,
    broken: Callable[[], Source[Any]] | None = None,
    timeout: Duration = 30,
) -> None:
    """Raises an AssertionError that says where and how a source breaks its contract.

    `make` builds the source anew for each start, always on the same input, which is empty at first. `add`, plain or
    async, appends records to that input: all at once before the first start if the source is `bounded`, and
    otherwise some at a time. `record` makes the nth record, as the source yields it. `broken` builds a source that
    cannot open. `timeout` limits each wait. A source that is `divisible` is also read by several workers, and one
    that is `rewindable` is read again.

    "exactly_once" allows no loss, no doubles and no disorder within a split. "at_least_once" only forbids loss.
    "not_resumable" is like the first, except that a crash may lose what was read since the last checkpoint. Such a
    source gets records only while a job reads it, so `add` can send to a live connection.

    Records are compared with `==`, and the rows of frames as dicts. `record` gives `{"n": n}` by default, for n below
    300. A source with `uses_frames` gets 32 times as many, in two calls of `add` if it is bounded. The check of a
    divisible source shows the most on an input with several splits.
    """
    require_choice(guarantee, "check_source's guarantee", get_args(Guarantee))
    if bounded and guarantee == "not_resumable":
        raise FlowError("a source that is not resumable gets its records while it runs: leave out bounded=True")
    trial = Trial(record, guarantee, timeout)
    async with trial.running():
        await _SourceCheck(trial, make, add, bounded).run(broken)


class _Valve(Sink[Any]):
    def __init__(self, refuses_to_open: bool) -> None:
        self.gate = Gate()
        self._refuses_to_open = refuses_to_open

    async def open(self) -> None:
        if self._refuses_to_open:
            raise Planned("the contract checks fail this start")

    async def write(self, records: list[Any]) -> None:
        await self.gate.go_through()


class _Kept(TransactionalSink[Any]):
    """What an exactly-once sink would show."""

    def __init__(self) -> None:
        self.records: list[Any] = []
        self._marker: str | None = None

    async def commit(self, transaction: Transaction) -> None:
        if not transaction.is_published(self._marker):
            self.records += [record for batch in transaction.batches() for record in batch]
            self._marker = transaction.marker


class _SourceCheck:
    def __init__(
        self, trial: Trial, make: Callable[[], Source[Any]], add: Callable[[list[Any]], object], bounded: bool
    ) -> None:
        self._trial = trial
        self._make = make
        self._add_to_input = add
        self._resumable = trial.guarantee != "not_resumable"
        self._bounded = bounded
        self._kept = _Kept()
        self._added = 0
        self._may_be_lost: set[int] = set()
        self._split_of: dict[int, str] = {}
        self._time_of: dict[int, int] = {}

    async def run(self, broken: Callable[[], Source[Any]] | None) -> None:
        stages = {
            "a start that another step fails": self._close_unread,
            "stop and resume": self._stop_and_resume,
            "crash before a checkpoint": self._crash_before_checkpoint,
            "crash before commit": self._crash_before_commit,
            "crash after commit": self._crash_after_commit,
            "restart of the same object": self._restart,
            "several workers": self._divide,
            "backpressure": self._backpressure,
            "stop while stuck": self._stop_while_stuck,
            "the end of the input" if self._bounded else "stop while quiet": self._finish,
            "a rewind": self._rewind,
        }
        if self._bounded:
            await self._add(len(self._trial.records))
        self._first = self._make()
        if getattr(self._first, "uses_frames", False):
            self._trial.scale(Frame.ROWS_PER_CREDIT)
            if self._bounded:
                await self._add(len(self._trial.records))
                self._first = self._make()
        if broken is not None:
            await self._trial.fail_to_open(self._build(broken), self._probe)
        await self._trial.run_stages(stages, self._judge)

    @property
    def _portion(self) -> int:
        return self._trial.portion

    # The stages

    async def _close_unread(self) -> None:
        await self._trial.start_in_vain(self._build(lambda: self._first, sink_refuses=True), self._probe, state="state")

    async def _stop_and_resume(self) -> None:
        """The first stop comes before any record: a source that starts at "now" must have stored when that was."""
        await self._start()
        await self._trial.stop()
        for _ in range(2):
            if self._resumable:
                await self._add(self._portion)
            await self._start()
            await self._read(self._portion, add=not self._resumable)
            await self._trial.stop()

    async def _crash_before_checkpoint(self) -> None:
        await self._start()
        await self._read_at_risk()
        await self._trial.crash()

    async def _crash_before_commit(self) -> None:
        await self._checkpoint_and_hold_commit()
        await self._trial.crash()

    async def _crash_after_commit(self) -> None:
        """The source has read on by then, so one that acknowledges more than the positions loses records."""
        await self._checkpoint_and_hold_commit()
        if self._resumable:
            await self._read(self._portion)
        commits = self._probe.calls_returned
        self._probe.gate.open()
        await self._trial.until(lambda: self._probe.calls_returned > commits, "commit() did not return")
        await self._trial.crash()

    async def _restart(self) -> None:
        await self._start(restart=True)
        await self._read_at_risk()
        self._probe.fail()
        await self._trial.until_reopened(self._probe)
        await self._read(self._portion)
        await self._trial.stop()

    async def _divide(self) -> None:
        """It goes on from the positions of the last job, and hands its own to the next."""
        if not (self._probe.divides and self._resumable):
            return
        trial, kept = self._trial, self._kept.records
        division = Division(trial, self._make, self._probe.positions, self._watch)

        def short_of_a_portion(records: list[Any]) -> str:
            count = len(records)
            return f"the workers had yielded only {count} of {self._portion} records" * (count < self._portion)

        def short_of_all(records: list[Any]) -> str:
            return trial.lacking(trial.numbers_of(kept + records), range(self._added))

        await division.run(1, lambda _: "")
        for workers in (3, 2):
            await self._add(self._portion)
            kept += await division.run(workers, short_of_a_portion)
        await self._add(self._portion)
        rest = await division.run(3, short_of_all, to_the_end=self._bounded, crash=True)
        if trial.guarantee == "exactly_once":
            trial.require_no_doubles(trial.numbers_of(kept + rest))
        flow = self._build(self._make)
        self._probe.handed_over = division.positions
        await trial.start(flow, self._probe)
        await trial.checkpoint()
        await trial.stop()

    async def _backpressure(self) -> None:
        await self._start()
        probe, rounds = self._probe, 0

        def held() -> bool:
            nonlocal rounds
            rounds = rounds + 1 if probe.out_of_credit and self._valve.gate.holding else 0
            return rounds >= _ROUNDS_WITHOUT_CREDIT or reading.done()

        self._valve.gate.shut()
        reading = asyncio.create_task(self._read(_FLOOD_PORTIONS * self._portion))
        try:
            await self._trial.until(held, "the source did not fill the job's channels")
            self._valve.gate.open()
            await reading
        finally:
            reading.cancel()
        await self._trial.stop()

    async def _stop_while_stuck(self) -> None:
        await self._start()
        self._valve.gate.shut()
        await self._read(1)
        await self._trial.stop(at_once=True)

    async def _finish(self) -> None:
        trial = self._trial
        if not self._bounded:
            await self._read_all(len(trial.records) - self._portion)
        await self._read_all(len(trial.records))
        if problem := self._lacking():
            raise trial.breach(problem)

    async def _rewind(self) -> None:
        """To the middle of its timestamps if it gives any, and otherwise to the beginning."""
        if self._probe.rewindable:
            times = self._time_of
            to_ms = max(0, min(median_low(times.values()), round(time.time() * 1000) - 1)) if times else 0
            self._may_be_lost = {number for number, at_ms in times.items() if at_ms < to_ms}
            self._kept.records = []
            await self._read_all(len(self._trial.records), rewind_to=to_datetime(to_ms))
            if problem := self._lacking():
                raise self._trial.breach(problem)

    # Their parts

    def _build(self, make: Callable[[], Source[Any]], *, sink_refuses: bool = False) -> Flow:
        source = make()
        if not isinstance(source, Source):
            raise FlowError(f"check_source needs a function that returns a Source, not {type_name(source)}")
        self._probe, self._valve, flow = SourceProbe(source, self._watch), _Valve(sink_refuses), Flow("contract")
        stream = flow.source(self._probe, name="source")
        stream.sink(self._valve, name="valve")
        stream.sink(self._kept, name="kept")
        return flow

    async def _start(self, *, restart: bool = False, rewind_to: datetime | None = None) -> None:
        await self._trial.start(self._build(self._make), self._probe, restart=restart, rewind_to=rewind_to)

    def _watch(self, chunk: Chunk[Any]) -> None:
        records = records_in(chunk)
        if len(records) > BATCH_SIZE * (1 if chunk.frame is None else Frame.ROWS_PER_CREDIT):
            problem = f"a chunk has {len(records)} records, but context.limit was at most {BATCH_SIZE}"
            allowance = f", and a frame may have {Frame.ROWS_PER_CREDIT} times that" * (chunk.frame is not None)
            raise self._trial.breach(problem + allowance)
        numbers = self._trial.numbers_of(records)
        self._time_of |= {number: at for number, at in zip(numbers, chunk.timestamps or ()) if at is not None}
        for number in numbers:
            self._trial.stage_of[number] = self._trial.stage_name
            self._split_of[number] = chunk.split

    async def _add(self, count: int) -> None:
        trial, first = self._trial, self._added
        self._added = min(first + count, len(trial.records))
        if records := [trial.record(number) for number in range(first, self._added)]:
            await trial.within(call(self._add_to_input, records), "`add` did not return")

    async def _read(self, count: int, *, add: bool = True) -> None:
        trial, probe = self._trial, self._probe
        probe.allow(count)
        if add:
            await self._add(count)
        await trial.until(
            lambda: probe.yielded >= probe.allowed or probe.ended,
            lambda: f"the source had not yielded {probe.allowed - probe.yielded:g} of {count} records that it has",
        )
        if probe.ended:
            self._require_bounded()
            raise trial.breach(f"read() ended early: {trial.lacking(trial.stage_of, range(self._added))}")

    async def _read_at_risk(self) -> None:
        if not self._resumable:
            self._may_be_lost.update(range(self._added, self._added + self._portion))
        await self._read(self._portion)

    async def _checkpoint_and_hold_commit(self) -> None:
        await self._start()
        await self._read(self._portion)
        self._probe.gate.shut()
        await self._trial.checkpoint()
        await self._trial.until(lambda: self._probe.gate.holding, "an earlier commit() did not return")

    async def _read_all(self, total: int, rewind_to: datetime | None = None) -> None:
        await self._start(rewind_to=rewind_to)
        trial, probe = self._trial, self._probe

        async def complete() -> bool:
            if probe.ended:
                self._require_bounded()
            await trial.checkpoint()
            return not self._lacking()

        probe.allow(math.inf)
        await self._add(max(0, total - self._added))
        if self._bounded:
            await trial.within(trial.job.wait(), "read() did not end, though the source is said to be bounded")
        else:
            await trial.until(complete, self._lacking)
        await trial.stop()

    def _require_bounded(self) -> None:
        if not self._bounded:
            raise self._trial.breach("read() ended. If the source is meant to, pass bounded=True")

    def _lacking(self) -> str:
        wanted = set(range(self._added)) - self._may_be_lost
        return self._trial.lacking(self._trial.numbers_of(self._kept.records), wanted)

    def _judge(self) -> None:
        if self._trial.guarantee == "at_least_once":
            return
        numbers = self._trial.numbers_of(self._kept.records)
        self._trial.require_no_doubles(numbers)
        by_split = defaultdict(list)
        for number in numbers:
            by_split[self._split_of[number]].append(number)
        for each in by_split.values():
            self._trial.require_order(each)
