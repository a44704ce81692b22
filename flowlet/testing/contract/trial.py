"""One job after another on one state directory, with a deadline on every wait."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flowlet.api.flow import Flow
from flowlet.checkpoint.options import Checkpoints
from flowlet.core.errors import FlowError, FlowletError, StepError, brief
from flowlet.core.status import JobStatus
from flowlet.core.times import Duration, to_seconds
from flowlet.core.typevars import R
from flowlet.job.job import Job, supervisor_of
from flowlet.job.restart import Restart

from .probes import Planned, Probe

BATCH_SIZE = 8
PORTION = 10
_RECORDS = 300
_POLL_SECONDS = 0.001


class Breach(FlowletError, AssertionError):
    """A connector does not keep its contract."""


def numbered(number: int) -> Any:
    return {"n": number}


async def call(function: Callable[..., R | Awaitable[R]], *arguments: Any) -> R:
    """Calls one of the author's functions, which may be plain or async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


class Trial:
    def __init__(self, record: Callable[[int], Any], guarantee: str, timeout: Duration) -> None:
        self.record = record
        self.scale(1)
        self.stage_name = ""
        self.stage_of: dict[int, str] = {}
        """The stage in which each record last passed the connector."""
        self.guarantee = guarantee
        self.seconds = to_seconds(timeout, "timeout")
        self._job: Job | None = None
        self._probe: Probe | None = None
        self._state = Path()

    def scale(self, rows_per_credit: int) -> None:
        """Frames hold more records than batches do, and a stage must still take several."""
        self.portion = PORTION * rows_per_credit
        self.records = [self.record(number) for number in range(_RECORDS * rows_per_credit)]
        self._by_text = {repr(each): number for number, each in enumerate(self.records)}
        first = self.records[:_RECORDS]
        if any(first.index(each) != number for number, each in enumerate(first)) or (
            rows_per_credit > 1 and len(self._by_text) < len(self.records)
        ):
            raise FlowError("`record` must give a different record for each number, or a double could not be seen")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with TemporaryDirectory(prefix="flowlet-contract-") as folder:
            self._state = Path(folder)
            try:
                yield
            finally:
                if self._job is not None and (task := supervisor_of(self._job).task) is not None:
                    supervisor_of(self._job).abort()
                    await asyncio.wait([task], timeout=self.seconds)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.stage_name = name
        try:
            yield
        except StepError as error:
            if isinstance(error.__cause__, Breach):
                raise error.__cause__ from None
            raise self.breach(f"the job failed: {error}") from error

    async def run_stages(
        self, stages: Mapping[str, Callable[[], Awaitable[None]]], judge: Callable[[], object]
    ) -> None:
        for name, stage in stages.items():
            with self.stage(name):
                await stage()
                await call(judge)

    def breach(self, problem: str) -> Breach:
        return Breach(f"the {self.guarantee} contract is broken at {self.stage_name!r}: {problem}")

    # The job

    @property
    def job(self) -> Job:
        assert self._job is not None
        return self._job

    async def start(
        self,
        flow: Flow,
        probe: Probe,
        *,
        restart: bool = False,
        state: str = "state",
        rewind_to: datetime | None = None,
    ) -> None:
        self._probe = probe
        self._job = Job(
            flow,
            checkpoints=Checkpoints(self._state / state, interval=None),
            restart=Restart(1, backoff=0) if restart else None,
            batch_size=BATCH_SIZE,
            capacity=BATCH_SIZE,
            rewind_to=rewind_to,
        )
        await self.within(self._job.__aenter__(), "open() did not return")

    async def start_in_vain(self, flow: Flow, probe: Probe, *, state: str) -> None:
        try:
            await self.start(flow, probe, state=state)
        except StepError as error:
            if state == "state" and not isinstance(error.__cause__, Planned):
                raise
        else:
            raise self.breach("the job started: open() should raise when the connector cannot work")
        self._require_clean_close()

    async def fail_to_open(self, flow: Flow, probe: Probe) -> None:
        with self.stage("failure to open"):
            await self.start_in_vain(flow, probe, state="broken")

    async def checkpoint(self) -> None:
        await self.within(self.job.checkpoint(), "a checkpoint did not complete")

    async def stop(self, *, at_once: bool = False) -> None:
        stopping = self.job.stop(timeout=0 if at_once else 2 * self.seconds)
        await self.within(stopping, "the job did not stop: does the connector ignore cancellation?")
        await self.job.wait()
        self._require_clean_close()

    async def crash(self) -> None:
        supervisor_of(self.job).abort()
        await self.within(self.job.wait(), "the job did not end: does the connector ignore cancellation?")
        self._require_clean_close()

    async def until_reopened(self, probe: Probe) -> None:
        def running() -> bool:
            return probe.opens > 1 and self.job.status in (JobStatus.RUNNING, JobStatus.UNHEALTHY)

        await self.until(running, "the connector did not open again")

    def _require_clean_close(self) -> None:
        assert self._probe is not None
        if (error := self._probe.close_error) is not None:
            problem = f"raised {error!r}" if isinstance(error, Exception) else "did not return in time"
            raise self.breach(f"close() {problem}") from error

    # Waiting

    async def within(self, awaitable: Awaitable[R], problem: str) -> R:
        """In a task of its own, so that code which ignores cancellation is reported and not waited for."""
        task = asyncio.ensure_future(awaitable)
        try:
            done, _ = await asyncio.wait([task], timeout=self.seconds)
        finally:
            task.cancel()
        if not done:
            raise self.breach(f"after {self.seconds:g} s, {problem}")
        return task.result()

    async def until(self, condition: Callable[[], bool | Awaitable[bool]], problem: str | Callable[[], str]) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        while not await call(condition):
            if self.job.status is JobStatus.FAILED:
                await self.job.wait()
            waited = loop.time() - began
            if waited > self.seconds:
                raise self.breach(f"after {self.seconds:g} s, {problem if isinstance(problem, str) else problem()}")
            await asyncio.sleep(max(_POLL_SECONDS, waited / 10))

    # Judging

    def numbers_of(self, records: Iterable[Any]) -> list[int]:
        numbers = []
        for record in records:
            guess = self._by_text.get(repr(record), 0)  # A search for each of many would take minutes.
            try:
                numbers.append(guess if self.records[guess] == record else self.records.index(record))
            except ValueError:
                like = brief(self.records[0])
                raise self.breach(f"{brief(record)} is not one of the records, which are like {like}") from None
        return numbers

    def lacking(self, numbers: Collection[int], wanted: Iterable[int]) -> str:
        """Says which records are missing, or nothing if none is."""
        missing = sorted(set(wanted).difference(numbers))
        return f"{len(missing)} records are missing, the first being {self._describe(missing[0])}" if missing else ""

    def require_no_doubles(self, numbers: Iterable[int]) -> None:
        if doubled := [number for number, times in Counter(numbers).items() if times > 1]:
            raise self.breach(f"{len(doubled)} records are doubled, the first being {self._describe(doubled[0])}")

    def require_order(self, numbers: list[int]) -> None:
        for earlier, later in pairwise(numbers):
            if later < earlier:
                raise self.breach(f"{self._describe(later)} came after {brief(self.records[earlier])}")

    def _describe(self, number: int) -> str:
        stage = self.stage_of.get(number)
        return f"{brief(self.records[number])} ({f'last seen at {stage!r}' if stage else 'never seen'})"
