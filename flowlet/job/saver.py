"""Takes the savepoints of a running job."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import anyio

from flowlet.checkpoint.coordinator import Coordinator
from flowlet.checkpoint.manifest import at_rest, read_manifest
from flowlet.checkpoint.options import Checkpoints, directory_of, require_place
from flowlet.checkpoint.savepoints import last_taken_ms, periodic_name, report_savepoint, write_savepoint
from flowlet.core.clock import Clock
from flowlet.core.errors import CheckpointError
from flowlet.core.log import Log
from flowlet.core.threads import run_blocking
from flowlet.core.times import to_ms, to_seconds
from flowlet.observe.timeline import Timeline
from flowlet.runtime.execution import Execution
from flowlet.store.image import StoreImage

from . import savepoints

StartChild = Callable[[str, Callable[[], Awaitable[None]]], None]


class Saver:
    """Pauses the sources until nothing is in flight, and copies the store as that checkpoint left it."""

    def __init__(self, execution: Execution, coordinator: Coordinator, start: StartChild, timeline: Timeline) -> None:
        self._execution = execution
        self._coordinator = coordinator
        self._options = coordinator.options
        self._start = start
        self._timeline = timeline
        self._running = False
        self._clock = execution.environment.clock
        self._log = execution.environment.log

    async def save(self, path: Path) -> set[str] | None:
        """Returns the steps that could not be compacted, or None if the run ended first.

        A child of the run does the work, so the store outlives the copying.
        """
        outcome: asyncio.Future[CheckpointError | set[str] | None] = asyncio.get_running_loop().create_future()

        async def child() -> None:
            result: CheckpointError | set[str] | None = None
            try:
                result = await self._write(path)
            except CheckpointError as error:
                result = None if self._coordinator.halted else error
            finally:
                # A copy that has begun is completed, even if the run is cancelled meanwhile.
                completed = result is None and path.is_dir() and any(path.iterdir())
                outcome.set_result(set() if completed else result)

        await self._execution.conditions.until(lambda: self._running or self._coordinator.halted)
        if self._coordinator.halted:
            return None
        self._start("savepoints", child)
        result = await asyncio.shield(outcome)
        if isinstance(result, CheckpointError):
            raise result
        return result

    async def run(self) -> None:
        self._running = True
        self._execution.conditions.notify()
        arguments = self._options, self._write, self._clock, self._log, self._timeline
        await take_periodic(*arguments, lambda: self._coordinator.halted)

    async def _write(self, path: Path) -> set[str]:
        seconds = to_seconds(self._options.timeout, "timeout")
        with anyio.move_on_after(seconds) as waiting:
            image = await self._image_at_rest()
        if waiting.cancelled_caught:
            raise CheckpointError(f"the savepoint timed out after {seconds:g} s: records were still in flight")
        with closing(image):
            return await run_blocking(write_savepoint, image, path)

    async def _image_at_rest(self) -> StoreImage:
        """Ordinary checkpoints go on while the channels empty."""
        execution = self._execution
        assert execution.store is not None
        with execution.resting():
            while True:
                await execution.conditions.until(lambda: execution.settled)
                execution.scheduler.pause()
                try:
                    await self._coordinator.checkpoint(unaligned=True)
                finally:
                    execution.scheduler.resume()
                image = execution.store.image()
                # A source that was waiting for input may have delivered one more chunk.
                if at_rest(read_manifest(image)):
                    return image
                image.close()


async def take_periodic(
    options: Checkpoints,
    write: savepoints.Write,
    clock: Clock,
    log: Log,
    timeline: Timeline,
    ending: Callable[[], bool] = lambda: False,
) -> None:
    """The period counts from the newest, so that restarts do not put them off."""
    if (periodic := options.savepoints) is None:
        return

    @contextmanager
    def logging_failure() -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OSError) as error:
            if not ending():
                log.error("a periodic savepoint failed: %s", error)

    folder, every_ms = require_place(periodic.directory, "Savepoints"), to_ms(periodic.every, "every")
    directory, last_ms = directory_of(options), clock.now_ms()
    with logging_failure():
        last_ms = last_taken_ms(await savepoints.periodic(folder), last_ms)
    while True:
        due = asyncio.Event()
        alarm = clock.call_at(last_ms + every_ms, due.set)
        try:
            await due.wait()
        finally:
            alarm.cancel()
        with logging_failure():
            with timeline.saving(folder / (name := periodic_name(clock.now_ms()))):
                others = await savepoints.periodic(folder)
                await savepoints.remove_periodic(folder, kept=others)
                uncompacted = await savepoints.save(folder / name, write, directory, log)
            # The new one is kept even if others are dated later, as they are after the clock was set back.
            await savepoints.remove_periodic(folder, kept=[name, *others[::-1][: periodic.keep - 1]])
            report_savepoint(log, folder / name, uncompacted)
        last_ms = clock.now_ms()
