"""Runs a flow on the real engine, with the test in charge of input, time and crashes."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

from flowlet.api.flow import Flow
from flowlet.api.steps import attach_sink, attach_source
from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.options import Checkpoints
from flowlet.core.errors import FlowError, JobError
from flowlet.core.options import require_choice
from flowlet.core.sink import TransactionalSink
from flowlet.core.source import Chunk
from flowlet.core.status import JobStatus
from flowlet.core.times import Duration, epoch_ms, to_ms
from flowlet.core.typevars import T
from flowlet.embedding.inbox import Inbox, intake_of
from flowlet.job.job import Job, supervisor_of
from flowlet.job.run import Run
from flowlet.plan.graph import Graph, Node, graph_of
from flowlet.runtime.reader import Reader
from flowlet.store.image import open_image
from flowlet.store.lmdb_file import FILE_NAME

from .clock import VirtualClock
from .fast_forward import FastForward
from .stand_ins import AtLeastOnceSink, ExactlyOnceSink, ScriptedSource

# Rounds of the loop after which a flow that has not settled is taken to wait for real time.
_EAGER_ROUNDS = 20


@dataclass
class _Rewired:
    _graph: Graph


class Harness:
    """Replaces a flow's sources and sinks, except those named in `keep`. Every call returns when it has settled.

    With `watermarks="manual"` only `watermark` moves event time. Processing time stands at `start_ms` until
    `advance` moves it. Other options are Job's, and `cache_bytes` is that of Checkpoints.

    A tiny `cache_bytes` tests the flow with its state on disk. A kept source that never ends must report its backlog,
    or the Harness cannot tell when the flow has settled. After sending to a kept Inbox, call `settle`.

    A user's coroutine takes real time, and the pauses of a Retry take none. The Harness also reports a function that
    emits its own mutable state.
    """

    def __init__(
        self,
        flow: Flow,
        *,
        watermarks: Literal["auto", "manual"] = "auto",
        keep: Collection[str] = (),
        start_ms: int = 0,
        cache_bytes: int = Checkpoints.cache_bytes,
        **options: Any,
    ) -> None:
        require_choice(watermarks, "watermarks", ("auto", "manual"))
        connectors = {node.name: node for node in graph_of(flow).nodes if node.connector is not None}
        for name in keep:
            _find(connectors, name, "source or sink")
        self._manual = watermarks == "manual"
        self._keep = keep
        self._replaced = {name: node.connector for name, node in connectors.items() if name not in keep}
        self._cache_bytes = cache_bytes
        self._options = options
        self._sources: dict[str, ScriptedSource] = {}
        self._sinks: dict[str, AtLeastOnceSink | ExactlyOnceSink] = {}
        self._flow = self._rewire(flow)
        self._clock = VirtualClock(start_ms)
        # What the test has done since the last restart. A crash repeats, in order, what its checkpoint lacks.
        self._script: list[Callable[[], Awaitable[None]]] = []
        self._start_ms = start_ms
        self._job: Job | None = None

    @property
    def job(self) -> Job:
        """The job that is running now, for its tables and metrics."""
        if self._job is None:
            raise JobError("the Harness is not running: use `async with Harness(flow) as h`")
        return self._job

    @property
    def now_ms(self) -> int:
        """Virtual processing time."""
        return self._clock.now_ms()

    async def send(self, source: str, *records: Any, timestamp_ms: int | None = None, split: str = "") -> None:
        """`timestamp_ms` stands in for the source's own timestamps.

        The flow gets copies of the records. If the source was an `Inbox(id=)`, repeats are dropped as they would be.
        """
        timestamps = None if timestamp_ms is None else [timestamp_ms] * len(records)
        chunk = Chunk(list(records), split=split, timestamps=timestamps)
        inbox = self._replaced.get(source)
        await self._feed(source, intake_of(inbox).identified(chunk) if isinstance(inbox, Inbox) else chunk)

    async def watermark(self, source: str, at: int | datetime, *, split: str = "") -> None:
        """`at` is epoch milliseconds, or an aware datetime."""
        await self._feed(source, Chunk([], split=split, watermark_ms=epoch_ms(at) if isinstance(at, datetime) else at))

    async def end(self, *sources: str) -> None:
        """Ends the input of these sources, or of all. With the last one, every window fires and the job finishes."""
        for name in sources or [name for name, source in self._sources.items() if not source.ended]:
            await self._feed(name, None)

    async def advance(self, duration: Duration) -> None:
        """Moves processing time, and stops at each timer on the way."""
        until_ms = self.now_ms + to_ms(duration, "the time to advance")
        await self._do(partial(self._advance_to, until_ms))

    async def restart(self, flow: Flow | None = None, **options: Any) -> None:
        """Checkpoints, crashes and recovers; as another `flow`, or with other options of Job, if given."""
        await self.settle()
        await self.job.checkpoint()
        self._script = []
        for sink in self._sinks.values():
            sink.checkpointed = len(sink.records)
        await supervisor_of(self.job).abort_and_join()
        self._options |= options
        if flow is not None:
            self._flow = self._rewire(flow)
        await self._start()

    async def crash(self) -> None:
        """Crashes with no checkpoint, and replays what was sent since the last `restart`."""
        await supervisor_of(self.job).abort_and_join()
        await self._start()
        for action in self._script:
            await action()

    def take(self, sink: str) -> list[Any]:
        """What has reached the sink since the last take. After a crash it repeats only if the real sink would."""
        return _find(self._sinks, sink, "replaced sink").take()

    async def settle(self) -> None:
        """Waits until nothing more happens without input or time, and raises the job's failure."""
        rounds = 0
        while self.job.status in (JobStatus.RUNNING, JobStatus.UNHEALTHY):
            run = supervisor_of(self.job).run
            assert run is not None
            quiet = run.execution.scheduler.quiet
            if quiet and self._settled(run):
                return
            rounds = rounds + 1 if quiet else 0
            await asyncio.sleep(0 if rounds < _EAGER_ROUNDS else 0.001)
        await self.job.wait()

    async def __aenter__(self) -> Self:
        self._directory = TemporaryDirectory(prefix="flowlet-harness-")
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._job is not None:
            await supervisor_of(self._job).abort_and_join()
        self._directory.cleanup()

    async def _start(self) -> None:
        checkpoints = Checkpoints(self._directory.name, interval=None, cache_bytes=self._cache_bytes)
        self._job = Job(self._flow, checkpoints=checkpoints, **self._options)
        self._clock = VirtualClock(self._time_of_checkpoint())
        supervisor_of(self._job).environment.put_under_test(self._clock)
        await self._job.__aenter__()
        await self.settle()

    def _time_of_checkpoint(self) -> int:
        """Not always that of the last restart: an inbox or the state budget may have demanded a later one."""
        directory = Path(self._directory.name)
        if not (directory / FILE_NAME).exists():
            return self._start_ms
        with open_image(directory) as image:
            manifest = read_manifest(image)
        return manifest["time_ms"] if manifest["checkpoint"] else self._start_ms

    async def _feed(self, name: str, chunk: Chunk[Any] | None) -> None:
        source = _find(self._sources, name, "replaced source")
        if source.ended:
            raise JobError(f"the source {name!r} has ended")
        await self._do(partial(self._release, source, source.append(chunk)))

    async def _advance_to(self, until_ms: int) -> None:
        fast_forward = FastForward()
        await self._clock.advance(0, self.settle)
        while (now_ms := self.now_ms) < until_ms:
            run = supervisor_of(self.job).run
            assert run is not None
            tasks = [] if run.execution.scheduler.stopped else run.execution.tasks
            await self._clock.advance(fast_forward.skip(tasks, now_ms, until_ms) - now_ms, self.settle)

    async def _release(self, source: ScriptedSource, chunks: int) -> None:
        source.release(chunks)
        await self.settle()

    async def _do(self, action: Callable[[], Awaitable[None]]) -> None:
        self._script.append(action)
        await action()

    def _settled(self, run: Run) -> bool:
        execution = run.execution
        if execution.ended or not execution.settled:  # A job whose input has ended is about to finish.
            return False
        if any(task.blocked for task in execution.tasks):  # It may have an alarm that is due.
            return False
        published = all(committer.done for committer in run.delivery.committers.values() if committer.sink.eager)
        return published and all(self._has_nothing_to_read(reader) for reader in execution.readers.values())

    def _has_nothing_to_read(self, reader: Reader) -> bool:
        scripted = self._sources.get(reader.name)
        return reader.exited or (scripted.drained if scripted else not any(reader.progress.backlog.values()))

    def _rewire(self, flow: Flow) -> _Rewired:
        graph = graph_of(flow).copy()
        for node in graph.nodes:
            if node.connector is not None and node.name not in self._keep:
                self._replace_connector(node)
        return _Rewired(graph)

    def _replace_connector(self, node: Node) -> None:
        if node.kind == "source":
            source = self._sources.setdefault(node.name, ScriptedSource(self._manual))
            attach_source(node, source)
            node.preload = False  # The test decides the order.
        else:
            stand_in = ExactlyOnceSink() if isinstance(node.connector, TransactionalSink) else AtLeastOnceSink()
            attach_sink(node, self._sinks.setdefault(node.name, stand_in))


def _find(known: dict[str, T], name: str, what: str) -> T:
    if name not in known:
        raise FlowError(f"the flow has no {what} named {name!r}: choose from {sorted(known)}")
    return known[name]
