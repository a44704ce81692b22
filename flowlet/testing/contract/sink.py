"""Writes to one target through stops and crashes, and compares the target with what went in after each."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Literal, get_args

from flowlet.api.flow import Flow
from flowlet.core.conditions import Conditions
from flowlet.core.errors import FlowError, brief, type_name
from flowlet.core.options import require_choice
from flowlet.core.sink import Sink, TransactionalSink
from flowlet.core.source import Chunk, Source, SourceContext
from flowlet.core.times import Duration
from flowlet.core.typevars import T
from flowlet.job.job import supervisor_of

from .probes import Probe, SinkProbe, TransactionalProbe
from .trial import PORTION, Trial, call, numbered

Guarantee = Literal["exactly_once", "at_least_once"]
AnySink = Sink[T] | TransactionalSink[T]
Read = Callable[[], Iterable[T] | Awaitable[Iterable[T]]]
Stall = Callable[[], AbstractAsyncContextManager[object]]

# More than the job keeps apart, so that one transaction holds several checkpoints.
_CHECKPOINTS_BEHIND = 5
# The records of each worker are numbered from a multiple of this, which the first does not reach.
_RECORDS_OF_A_WORKER = 250


async def check_sink(
    make: Callable[[], AnySink[T]],
    *,
    read: Read[T],
    guarantee: Guarantee,
    ordered: bool = True,
    record: Callable[[int], T] = numbered,
    broken: Callable[[], AnySink[Any]] | None = None,
    stall: Stall | None = None,
    timeout: Duration = 30,
) -> None:
    """Raises an AssertionError that says where and how a sink breaks its contract.

    `make` builds the sink anew for each start, always on the same target, which is empty at first. `read`, plain or
    async, returns all the records in that target, and in the order of writing if `ordered`. `record` makes the nth
    record. `broken` builds a sink that cannot open. Within the async context manager that `stall` returns, the
    target takes nothing. `timeout` limits each wait. A transactional sink that is `divisible` is also opened by
    two workers.

    "exactly_once" allows no loss and no doubles. "at_least_once" allows doubles, if the first copies keep their
    order. With two workers, `ordered` holds within each. `read` is called again until all records are there, so only a
    sink that hangs or loses some uses up the timeout. Records are compared with `==`, and `record` gives `{"n": n}` by
    default.
    """
    require_choice(guarantee, "check_sink's guarantee", get_args(Guarantee))
    trial = Trial(record, guarantee, timeout)
    async with trial.running():
        await _SinkCheck(trial, make, read, guarantee == "exactly_once", ordered).run(broken, stall)


class _Supply(Source[Any]):
    def __init__(self, record: Callable[[int], Any], first: int) -> None:
        self.first = self.available = self.position = first
        self.handed_out: list[tuple[int, Any]] = []
        self._record = record
        self._changes = Conditions()

    def add(self, count: int) -> None:
        self.available += count
        self._changes.notify()

    async def open(self, context: SourceContext) -> None:
        self.position = context.positions.get("", self.first)

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[Any]]:
        while True:
            await self._changes.until(lambda: self.position < self.available)
            numbers = range(self.position, min(self.available, self.position + context.limit))
            records = [self._record(number) for number in numbers]
            self.handed_out += zip(numbers, records)
            self.position = numbers.stop
            yield Chunk(records, self.position)


class _SinkCheck:
    def __init__(
        self,
        trial: Trial,
        make: Callable[[], AnySink[Any]],
        read: Read[Any],
        exact: bool,
        ordered: bool,
        worker: int = 0,
    ) -> None:
        self._trial = trial
        self._make = make
        self._read = read
        self._exact = exact
        self._ordered = ordered
        self._worker = worker
        self._supply = _Supply(trial.record, worker * _RECORDS_OF_A_WORKER)

    async def run(self, broken: Callable[[], AnySink[Any]] | None, stall: Stall | None) -> None:
        stages: dict[str, Callable[[], Awaitable[None]]] = {
            "crash before a checkpoint": self._crash_before_checkpoint,
            "stop and resume": self._stop_and_resume,
            "crash before commit": self._crash_before_commit,
            "crash during commit": self._crash_during_commit,
            "crash after commit": self._crash_after_commit,
            "restart of the same object": self._restart,
            "backpressure": self._backpressure,
        }
        if stall is not None:
            stages["stop while stuck"] = partial(self._stop_while_stuck, stall)
        if broken is not None:
            await self._trial.fail_to_open(self._build(broken), self._probe)
        await self._trial.run_stages(stages, self._recover_and_judge)
        if isinstance(self._probe, TransactionalProbe) and self._probe.divides:
            second = Trial(self._trial.record, self._trial.guarantee, self._trial.seconds)
            async with second.running():
                with self._trial.stage("two workers"), second.stage("two workers"):
                    await self._beside(_SinkCheck(second, self._make, self._read, self._exact, self._ordered, 1))

    # The stages

    async def _crash_before_checkpoint(self) -> None:
        await self._start()
        await self._send(PORTION)
        eager = isinstance(self._probe, TransactionalProbe) and self._probe.eager
        await (self._until_delivered() if eager else self._until_taken())
        await self._trial.crash()

    async def _stop_and_resume(self) -> None:
        """The stop that ends the stage comes while the sink is quiet."""
        await self._start()
        await self._send(PORTION)
        await self._trial.stop()

    async def _crash_before_commit(self) -> None:
        await self._start_and_hold()
        await self._trial.crash()

    async def _crash_during_commit(self) -> None:
        """At the first, the middle and the last of the waits that the latest whole call made."""
        waits = self._probe.waits
        for wait in sorted({1, (waits + 1) // 2, waits} - {0, waits or 1}):
            await self._crash_at(wait)
            await self._recover_and_judge()
        await self._crash_at(waits)

    async def _crash_at(self, wait: int) -> None:
        await self._start_and_hold()
        trial, probe = self._trial, self._probe
        probe.on_wait = lambda: supervisor_of(trial.job).abort() if probe.waits == wait else None
        probe.gate.open()
        await trial.until(lambda: probe.calls_returned > 0 or probe.waits >= wait > 0, "commit() did not return")
        await trial.crash()

    async def _crash_after_commit(self) -> None:
        """The target has two commits that no checkpoint has confirmed, so both come again."""
        await self._start_and_hold()
        await self._send(1)
        await self._trial.checkpoint()
        self._probe.gate.open()
        await self._until_delivered()
        await self._trial.crash()

    async def _restart(self) -> None:
        await self._start_and_hold(restart=True)
        self._probe.fail()
        self._probe.gate.open()
        await self._trial.until_reopened(self._probe)
        await self._send(PORTION)
        await self._trial.stop()

    async def _backpressure(self) -> None:
        await self._start_and_hold()
        for _ in range(_CHECKPOINTS_BEHIND):
            self._add(PORTION)
            await self._trial.checkpoint()
        self._probe.gate.open()
        await self._send(0)
        await self._trial.stop()

    async def _stop_while_stuck(self, stall: Stall) -> None:
        await self._start()
        async with stall():
            await self._send(1)
            await self._trial.checkpoint()
            await self._trial.until(lambda: self._probe.gate.passed > 0, "the sink was given nothing")
            await self._trial.stop(at_once=True)

    async def _beside(self, other: "_SinkCheck") -> None:
        """Each commits while the other is open or has commits that come again, and both then recover."""
        await other._start_and_hold()
        await self._crash_after_commit()
        other._probe.gate.open()
        await other._until_delivered()
        await other._trial.crash()
        await self._recover_and_judge()
        await other._recover_and_judge()

    async def _recover_and_judge(self) -> None:
        """The target is read before `close`, which a killed process never gets to."""
        trial = self._trial
        await self._start()
        await self._send(1)
        await self._until_taken()
        await trial.checkpoint()
        await self._until_delivered()
        numbers: list[int] = []
        own = range(self._supply.first, self._supply.available)

        async def complete() -> bool:
            numbers[:] = trial.numbers_of(await trial.within(call(self._read), "`read` did not return"))
            return not lacking()

        def lacking() -> str:
            return trial.lacking(numbers, own)

        await trial.until(complete, lacking)
        await trial.stop()
        if self._exact:
            trial.require_no_doubles(numbers)
        if self._ordered:
            trial.require_order([number for number in dict.fromkeys(numbers) if number in own])
        for number, record in self._supply.handed_out:
            if record != trial.records[number]:
                raise trial.breach(f"the sink changed {brief(trial.records[number])} to {brief(record)}")

    # Their parts

    def _build(self, make: Callable[[], AnySink[Any]]) -> Flow:
        sink = make()
        if not isinstance(sink, Sink | TransactionalSink):
            raise FlowError(f"check_sink needs a function that returns a sink, not {type_name(sink)}")
        probe = SinkProbe(sink) if isinstance(sink, Sink) else TransactionalProbe(sink, self._worker)
        self._probe: Probe = probe
        flow = Flow("contract")
        flow.source(self._supply, name="supply").sink(probe, name="sink")
        return flow

    async def _start(self) -> None:
        await self._trial.start(self._build(self._make), self._probe)

    async def _start_and_hold(self, *, restart: bool = False) -> None:
        """Returns when a checkpoint has records that wait at the sink's door."""
        flow = self._build(self._make)
        self._probe.gate.shut()
        await self._trial.start(flow, self._probe, restart=restart)
        self._add(PORTION)
        if isinstance(self._probe, TransactionalProbe):
            await self._until_taken()
        else:
            await self._trial.until(lambda: self._probe.gate.holding, "the sink was given nothing")
        await self._trial.checkpoint()
        await self._trial.until(lambda: self._probe.gate.holding, "the sink was given nothing")

    def _add(self, count: int) -> None:
        first = self._supply.available
        self._trial.stage_of |= dict.fromkeys(range(first, first + count), self._trial.stage_name)
        self._supply.add(count)

    async def _send(self, count: int) -> None:
        """Returns when the job has read all records, or a held sink keeps it from that."""
        self._add(count)
        supply, probe = self._supply, self._probe
        if isinstance(probe, TransactionalProbe):
            await self._until_taken()
        elif not (probe.gate.holding and count):
            await self._trial.until(lambda: supply.position == supply.available, "write() did not return")

    async def _until_taken(self) -> None:
        """Waits until every record is written, or is in the outbox of a transactional sink."""
        supply, run = self._supply, supervisor_of(self._trial.job).run
        assert run is not None
        await self._trial.until(
            lambda: supply.position == supply.available and run.execution.settled, "write() did not return"
        )

    async def _until_delivered(self) -> None:
        await self._until_taken()
        run = supervisor_of(self._trial.job).run
        assert run is not None
        await self._trial.until(
            lambda: all(each.done for each in run.delivery.committers.values()), "commit() did not return"
        )
