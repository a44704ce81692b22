"""Starts, rescales and stops a job of several workers."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import anyio

from flowlet.checkpoint.fills import EndedExchange
from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.manifest import Layout, read_manifest
from flowlet.checkpoint.redistribution import settled
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.errors import CheckpointError, JobError
from flowlet.core.share import Share
from flowlet.core.status import Finding, JobStatus
from flowlet.core.threads import run_blocking
from flowlet.core.times import to_seconds
from flowlet.job.lifetime import Lifetime
from flowlet.job.options import JobSettings
from flowlet.job.restart import Restarts
from flowlet.job.saver import take_periodic
from flowlet.job.views import NamedTable, TableView
from flowlet.observe.cluster import ClusterObserver
from flowlet.observe.merging import merge_infos
from flowlet.observe.reporter import Reporter
from flowlet.plan.division import divide, refuse_dropped_exchanges, refuse_embedded
from flowlet.plan.erasure import Stages
from flowlet.plan.graph import Graph
from flowlet.plan.planner import Plan, make_plan
from flowlet.runtime import catch_up
from flowlet.store.base import Store
from flowlet.store.image import StoreImage

from .launcher import Handle, Launcher
from .rescaling import rescale
from .rewinding import Rewinding
from .savepoints import save_stored
from .stores import Stores, deal, images_of, options_of, share_in, write_merged
from .tables import ClusterTables
from .together import first_of, together
from .watch import Watch
from .worker import Assignment, Worker
from .workers import PartlyEnded, Supervision, Workers

# After a stop's timeout the workers still checkpoint, publish and close. `flowlet run` allows five seconds.
_GRACE_SECONDS = 4.5


class _InProcess(Worker):
    async def replace(self) -> None:
        raise JobError("a worker in its supervisor's process cannot be replaced")


class ClusterSupervisor(Lifetime):
    """Owns a cluster's life and the job's own store. It moves no record, and restarts one worker at a time.

    `load` gives the flow's graph in any process. Unless the workers are `local`, they cannot see its directory.
    """

    observer: ClusterObserver
    observer_type = ClusterObserver

    def __init__(
        self,
        load: Callable[[], Graph],
        count: int,
        launcher: Launcher,
        settings: JobSettings,
        reporters: Sequence[Reporter],
        *,
        local: bool = True,
    ) -> None:
        graph = load()
        if count > 1 or not local:
            refuse_embedded(graph)
        self._plan_for: Callable[[int], Plan] = cache(
            lambda workers: make_plan(divide(graph, Share(0, workers)), chaining=settings.chaining)
        )
        super().__init__(self._plan_for(count), settings, reporters, connectors={})
        refuse_dropped_exchanges(self.plan, settings.drop_state)
        self.count = count
        # Those of the job's own layout, from their launch on.
        self.workers: Workers | None = None
        self._tables = ClusterTables(self.plan)
        self._load = load
        self._launcher = launcher
        self._local = local
        self._stores: Stores | None = None
        self._at_work = self._draining = False
        self._watch: Watch | None = None

    @property
    def problems(self) -> dict[str, str]:
        return self.observer.problems

    @property
    def status(self) -> JobStatus:
        return self.observer.status_for(super().status)

    @property
    def finished_before(self) -> bool:
        prepared = self.workers.prepared.values() if self.workers else ()
        return bool(prepared) and all(each.finished_before for each in prepared)

    def diagnose(self) -> list[Finding]:
        return self.observer.diagnose()

    def log_failure(self, failure: Exception) -> None:
        self.log.for_worker(self.observer.worker_with(failure)).error("%s", failure, exc_info=failure)

    async def checkpoint(self) -> CheckpointInfo:
        """Sizes are those of all workers together. The number and the duration are the greatest."""
        self.require_checkpoints()
        if (infos := await self._while_at_work(lambda workers: workers.ask_all("checkpoint"))) is None:
            if self.status is JobStatus.FINISHED and (last := self.metrics().checkpoints.last) is not None:
                return last
            raise JobError(f"the job {self.name!r} cannot take a checkpoint: its status is {self.status}")
        await self._refresh()
        return merge_infos(infos)

    async def erase_in_stages(self, key: Any, stages: Stages) -> set[str] | None:
        return await self._while_at_work(lambda workers: workers.erase(key, stages))  # type: ignore[no-any-return]

    def view(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        return self._tables.view(table)

    def on_begin(self) -> None:
        self._tables.open()

    def on_end(self, failure: BaseException | None) -> None:
        self._tables.close(failure)

    async def write_savepoint(self, path: Path) -> set[str]:
        if (uncompacted := await self._while_at_work(partial(self._save_running, path))) is not None:
            return uncompacted  # type: ignore[no-any-return]
        if path.is_dir() and any(path.iterdir()):
            return set()  # A copy that has begun is completed, even if the job ends meanwhile.
        await self.changes.until(lambda: not self.active)
        if self.status is JobStatus.STARTING:
            raise JobError(f"the job {self.name!r} cannot take a savepoint while it is starting")
        async with self.saving:
            return await save_stored(self.require_checkpoints(), self.store_id, path, self.log)

    async def work(self, store: Store | None, restarts: Restarts, on_started: Callable[[], None]) -> bool:
        options, self.workers, self._watch, anew = self.settings.checkpoints, None, None, False
        self._stores = Stores(store, options, self.settings.drop_state, self.log) if store and options else None
        because = None
        while True:
            try:
                layout = await self._lay_out(anew=anew, because=because)
                async with self._launched(layout) as self.workers:
                    try:
                        return await self._run(self.workers, layout, on_started)
                    except PartlyEnded as reason:
                        self.log.info("deals its state anew, because %s", reason)
                        anew, because = True, None
            except EndedExchange as reason:
                because = str(reason)

    async def _lay_out(self, *, anew: bool, because: str | None) -> Layout | None:
        """None for one worker that runs in this process, on the job's own store."""
        count = None if self.count == 1 and self._local else self.count
        if self._stores is not None:
            arguments = self._stores, self._plan_for, count, self._empty, self.settings.rewind_ms, self.log
            await rescale(*arguments, local=self._local, anew=anew, because=because)
            self.store_id = read_manifest(self._stores.root)["store_id"]
            return self._stores.layout
        if count is None:
            return None
        dealt = deal(await self._empty(None, None), self.plan)
        return Layout(workers=count, generation="", dealt=dealt, steps={}, dropped=[], draining=False)

    async def _run(self, workers: Workers, layout: Layout | None, on_started: Callable[[], None]) -> bool:
        async with self._tables.reading(workers):
            try:
                return await workers.run(partial(self._direct, workers, layout, on_started), to_read=True)
            finally:
                self._at_work = False
                self.changes.notify()
                with anyio.CancelScope(shield=True):
                    async with self.saving:  # A copy that has begun needs the store until it is complete.
                        pass

    @asynccontextmanager
    async def _launched(
        self, layout: Layout | None, *, briefly: bool = False, dropping: Collection[str] | None = None
    ) -> AsyncIterator[Workers]:
        root, options = self._stores.root if self._stores else None, self.settings.checkpoints
        owned = root.prove_owner if root is not None else anyio.lowlevel.checkpoint
        async with AsyncExitStack() as stack:
            handles: Sequence[Handle]
            if layout is None:
                handles = [worker := _InProcess((), None, root)]
                stack.push_async_callback(worker.abort)
                all_options = [options and replace(options, savepoints=None)]
            else:
                launch = self._launcher.launch(layout["workers"], briefly=briefly)
                handles = await stack.enter_async_context(launch)
                all_options = [options and options_of(options, layout, index) for index in range(len(handles))]
            wanted = self.settings.rewind_to if dropping is None else None
            rewinding = Rewinding(self._stores, layout, self._plan_for(len(handles)), wanted)
            drop_state = self.settings.drop_state if dropping is None else dropping
            common = replace(self.settings, from_savepoint=None, rewind_to=rewinding.to, drop_state=drop_state)
            settings = [replace(common, checkpoints=each) for each in all_options]
            later = self._watch is not None
            # One worker needs no splits dealt, and is the way out when a source refuses to be divided.
            merging = briefly and layout is not None and self.count == 1
            opens_sources = dropping is None and not merging
            assignments = [
                Assignment(self._load, share_in(layout, n), each, later, opens_sources)
                for n, each in enumerate(settings)
            ]
            watch = self._watch = Watch(self.observer, handles, briefly=briefly)
            await stack.enter_async_context(watch.running())
            clock, restart = self.environment.clock, self.settings.restart
            supervision = Supervision(self.log, clock, restart, owned, watch.note_death, rewinding.commit)
            # A drain that has begun is completed: windows may have fired past the splits of a worker that has drained.
            self._draining = layout is not None and layout["draining"] and not rewinding.is_new
            yield Workers(handles, assignments, "drained" if self._draining else "recovering", supervision)

    async def _empty(self, layout: Layout | None, dropping: Collection[str] | None) -> dict[str, set[str]]:
        splits: dict[str, set[str]] = {}

        async def direct() -> None:
            if self._draining:
                await workers.ask_all("ended")
            for rest in await workers.settle(published=True):
                for name, own in rest.splits.items():
                    splits.setdefault(name, set()).update(own)
            await workers.stop(_GRACE_SECONDS)

        async with self._launched(layout, briefly=True, dropping=dropping) as workers:
            await workers.run(direct)
        return splits

    async def _direct(self, workers: Workers, layout: Layout | None, on_started: Callable[[], None]) -> None:
        stop, indices = self.stop_request, range(len(workers.handles))
        await workers.changes.until(lambda: all(workers.up))
        if self._stores is not None:
            await self._stores.remove_others(and_caches=not self._local)
        await self._refresh()
        self._at_work = True
        self._tables.note_unfilled(unfilled := {name for each in workers.prepared.values() for name in each.unfilled})
        on_started()
        stop.call_on_change(workers.changes.notify)
        chores = [partial(self._begin_reading, workers, bool(unfilled)), *[partial(workers.remind, n) for n in indices]]
        if any(
            step.node.makes_watermarks and step.divided and step.watermarks_wanted for step in self.plan.steps.values()
        ):
            chores += [partial(workers.align, index) for index in indices]
        if self._stores is not None:
            save = partial(self._save_running, workers=workers)
            clock, timeline = self.environment.clock, self.observer.timeline
            chores.append(partial(take_periodic, self.require_checkpoints(), save, clock, self.log, timeline))
            if layout is not None:
                chores.append(partial(self._stores.root.maintain, self.environment.clock))
        await first_of(workers.finish, partial(workers.changes.until, lambda: stop.made), partial(_for_ever, chores))
        if all(outcome is JobStatus.FINISHED for outcome in workers.outcomes):
            self._tables.note_unfilled(set())
        if not all(workers.outcomes):
            await self._stop(workers)

    async def _begin_reading(self, workers: Workers, fills: bool) -> None:
        if len(workers.handles) > 1 and any(each.follows_clock for each in workers.prepared.values()):
            with anyio.move_on_after(catch_up.LONGEST_SECONDS):  # Their clocks wait for what was in the exchanges.
                await workers.settle()
        await workers.read("preload")
        preloads = fills or any(step.node.preload for step in self.plan.steps.values())
        await (workers.preload() if preloads else workers.ask_all("preloaded"))
        self._tables.note_unfilled(set())
        await workers.read("all")

    async def _stop(self, workers: Workers) -> None:
        stop = self.stop_request

        async def empty() -> None:
            if stop.drain and self._stores is not None:
                await self._stores.note_draining()
            if not workers.finishing:
                await workers.read("drained" if stop.drain else "stopped")
            await (workers.finish() if stop.drain or workers.finishing else workers.settle(published=True))
            self._tables.note_unfilled(set())

        workers.give_up_restarting()
        if await first_of(empty, partial(workers.changes.until, lambda: stop.overdue)):
            fate = "the checkpoints keep them" if self._stores else "without checkpoints they are lost"
            self.log.warning("the stop timed out with records on their way: %s", fate)
            self.observer.timeline.note_timeout(f"Records were still on their way: {fate}")

        async def out_of_time() -> None:
            await workers.changes.until(lambda: stop.overdue)
            await anyio.sleep(_GRACE_SECONDS)

        if await first_of(partial(workers.stop, max(0, stop.seconds_left)), out_of_time):
            silent = ", ".join(str(index) for index, outcome in enumerate(workers.outcomes) if outcome is None)
            self.log.warning("gave up on worker %s, whose last checkpoint stands", silent)
            self.observer.timeline.note_timeout(f"Worker {silent} did not answer, and its last checkpoint stands")

    async def _while_at_work(self, request: Callable[[Workers], Awaitable[Any]]) -> Any:
        """None if the workers are not at work, or end first."""
        replies = []

        async def ask(workers: Workers) -> None:
            replies.append(await request(workers))

        if self._at_work and self.workers is not None:
            await first_of(partial(ask, self.workers), partial(self.changes.until, lambda: not self._at_work))
        return replies[0] if replies else None

    async def _save_running(self, path: Path, workers: Workers) -> set[str]:
        assert self._stores is not None
        seconds, layout = to_seconds(self.require_checkpoints().timeout, "timeout"), self._stores.layout
        async with self.saving, AsyncExitStack() as stack:
            with anyio.move_on_after(seconds) as waiting:
                images = await self._images_at_rest(workers, layout, stack)
            if waiting.cancelled_caught:
                raise CheckpointError(f"the savepoint timed out after {seconds:g} s: records were still in flight")
            if layout is None:
                return await run_blocking(write_savepoint, images[0], path)
            return await write_merged(images, layout, path, self._stores.directory)

    async def _images_at_rest(self, workers: Workers, layout: Layout | None, keep: AsyncExitStack) -> list[StoreImage]:
        stores = self._stores
        assert stores is not None
        remote = None if self._local else stores.remote
        async with workers.paused():
            while True:
                await workers.settle(published=True)
                async with AsyncExitStack() as stack:
                    opening = images_of(layout, stores.directory, remote, self.log) if layout else stores.taken()
                    images = await stack.enter_async_context(opening)
                    # A source that was waiting for input may have delivered one more chunk.
                    if settled([read_manifest(image) for image in images]):
                        keep.push_async_exit(stack.pop_all())
                        return images

    async def _refresh(self) -> None:
        if self._watch is not None:
            await self._watch.refresh()


async def _for_ever(chores: Sequence[Callable[[], Awaitable[object]]]) -> None:
    await together(*chores)
    await anyio.sleep_forever()
