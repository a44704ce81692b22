"""Calls a job's reporters, so that none of them can fail it or hold it up."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from inspect import isawaitable

import anyio

from flowlet.core.errors import FlowError, brief, message_of
from flowlet.core.options import is_async
from flowlet.core.pace import run_paced
from flowlet.core.status import JobStatus
from flowlet.core.times import Duration, to_seconds
from flowlet.operators.asynchronous.caller import being_cancelled

from .catalogue import Reading, readings, user_readings
from .metrics import JobMetrics
from .observer import Observer
from .reporter import Report, Reporter

_LONGEST_REPORT_SECONDS = 30.0
_LAST_REPORT_SECONDS = 2.0
_CLEAN_UP_SECONDS = 1.0
_SHORTEST_PAUSE_SECONDS = 0.01

Series = tuple[str, ...]


def require_pause(every: Duration | None) -> float | None:
    if every is None:
        return None
    if (seconds := to_seconds(every, "a reporter's every")) < _SHORTEST_PAUSE_SECONDS:
        raise FlowError(f"a reporter's every must be at least {_SHORTEST_PAUSE_SECONDS} s, not {brief(every)}")
    return seconds


class Reporting:
    def __init__(self, reporters: Sequence[Reporter], observer: Observer) -> None:
        if not isinstance(reporters, list | tuple) or not all(isinstance(each, Reporter) for each in reporters):
            raise FlowError(f"reporters must be a list of Reporters, such as [StatsD(host)], not {brief(reporters)}")
        self.reporters = [(reporter, require_pause(reporter.every)) for reporter in reporters]
        self._observer = observer

    @asynccontextmanager
    async def running(self, outcome: Callable[[], JobStatus]) -> AsyncIterator[None]:
        """On leaving, unless by cancellation, each gets a last report with the status that the job will end in."""
        if not self.reporters:
            yield
            return
        observer = self._observer
        loops = [_ReportLoop(reporter, pause, observer) for reporter, pause in self.reporters]
        last: asyncio.Future[JobMetrics] = asyncio.get_running_loop().create_future()
        tasks = [asyncio.create_task(each.run(last), name=f"flowlet {observer.name} reporter") for each in loops]

        async def report_the_end(status: JobStatus) -> None:
            with suppress(Exception):  # The observer logs a snapshot that fails.
                last.set_result(replace(observer.metrics(channels=False), status=status))
                await asyncio.wait(tasks, timeout=_LAST_REPORT_SECONDS)
            for loop, task in zip(loops, tasks):
                if not task.done():
                    loop.complain(TimeoutError(f"the job has ended, and waited {_LAST_REPORT_SECONDS:g} s for it"))

        try:
            with ExitStack() as watching:
                for loop in loops:
                    loop.watch(watching)
                try:
                    yield
                except Exception:
                    with anyio.CancelScope(shield=True):  # A cancellation would take the failure's place.
                        await report_the_end(JobStatus.FAILED)
                    raise
                await report_the_end(outcome())
        finally:
            with anyio.CancelScope(shield=True):
                if remaining := [task for task in tasks if task.cancel()]:
                    await asyncio.wait(remaining, timeout=_CLEAN_UP_SECONDS)


class _ReportLoop:
    """Serves one reporter."""

    def __init__(self, reporter: Reporter, pause: float | None, observer: Observer) -> None:
        self._reporter = reporter
        self._pause = pause
        self._observer = observer
        self._failing = False
        # The user's counters belong to the flow, and may have counted for an earlier job.
        earlier = (reading for user in observer.user_metrics() for reading in user_readings(observer.name, user))
        self._reported = {_series(each): each.value for each in earlier}

    def watch(self, stack: ExitStack) -> None:
        try:
            stack.enter_context(self._reporter._watch(self._observer))
        except Exception as error:
            self.complain(error)

    async def run(self, last: asyncio.Future[JobMetrics]) -> None:
        ending = False
        while not ending and not being_cancelled():
            await asyncio.wait([last], timeout=self._pause)
            ending = last.done()
            try:
                await self._deliver(last.result() if ending else self._observer.metrics(channels=False))
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if being_cancelled():
                    raise
                self.complain(error)
            else:
                if self._failing:
                    self._observer.environment.log.info("the reporter %s works again", type(self._reporter).__name__)
                self._failing = False

    def complain(self, error: BaseException) -> None:
        if not self._failing:
            self._observer.environment.log.warning(
                "the reporter %s failed, and further failures are not logged until it has worked again: %s: %s",
                type(self._reporter).__name__,
                type(error).__name__,
                message_of(error),
                exc_info=None if isinstance(error, OSError) else error,
            )
        self._failing = True

    async def _deliver(self, metrics: JobMetrics) -> None:
        found: list[Reading] = []
        totals: dict[Series, float] = {}

        def flatten() -> Iterator[None]:
            for reading in readings(metrics):
                if reading.metric.kind != "gauge":
                    totals[series := _series(reading)] = reading.value
                    reading = Reading(*reading[:4], reading.value - self._reported.get(series, 0))
                found.append(reading)
                yield

        await run_paced(flatten(), self._observer.clock)
        report, call = Report(metrics, found), self._reporter.report
        result = call(report) if is_async(call) else await _on_a_thread(lambda: call(report))
        if isawaitable(result):
            async with asyncio.timeout(_LONGEST_REPORT_SECONDS):
                await result
        self._reported = totals


def _series(reading: Reading) -> Series:
    return reading.name, *reading.labels.values()


async def _on_a_thread(call: Callable[[], object]) -> object:
    """Not `run_blocking` or an executor: they wait for a call that hangs, at the job's end or the program's."""
    outcome: Future[object] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                # A future takes some exceptions, such as StopIteration, for something else.
                failure = RuntimeError(f"{type(error).__name__}: {message_of(error)}")
                failure.__cause__ = error
                ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
                outcome.set_exception(error if ordinary else failure)

    threading.Thread(target=run, name="flowlet reporter", daemon=True).start()
    return await asyncio.wrap_future(outcome)
