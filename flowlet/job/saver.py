"""Takes the savepoints of a running job."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import anyio

from flowlet.checkpoint import savepoints
from flowlet.checkpoint.coordinator import Coordinator
from flowlet.checkpoint.manifest import at_rest, read_manifest
from flowlet.checkpoint.options import require_path
from flowlet.core.errors import CheckpointError
from flowlet.core.threads import run_blocking
from flowlet.core.times import to_ms, to_seconds
from flowlet.runtime.execution import Execution
from flowlet.store.image import StoreImage

StartChild = Callable[[str, Callable[[], Awaitable[None]]], None]


class Saver:
    """Pauses the sources until nothing is in flight, and copies the store as that checkpoint left it."""

    def __init__(self, execution: Execution, coordinator: Coordinator, start: StartChild) -> None:
        self._execution = execution
        self._coordinator = coordinator
        self._options = coordinator.options
        self._start = start
        self._running = False
        self._clock = execution.environment.clock
        self._log = execution.environment.log

    async def save(self, path: Path) -> bool:
        """Says False if the run ended first. A child of the run does the work, so the store outlives the copying."""
        outcome: asyncio.Future[CheckpointError | bool] = asyncio.get_running_loop().create_future()

        async def child() -> None:
            result: CheckpointError | bool = False
            try:
                await self._save(path, savepoints.write_savepoint)
            except CheckpointError as error:
                result = False if self._coordinator.halted else error
            finally:
                # A copy that has begun is completed, even if the run is cancelled meanwhile.
                outcome.set_result(result or (path.is_dir() and any(path.iterdir())))

        savepoints.require_free(path)
        await self._execution.conditions.until(lambda: self._running or self._coordinator.halted)
        if self._coordinator.halted:
            return False
        self._start("savepoints", child)
        result = await asyncio.shield(outcome)
        if isinstance(result, CheckpointError):
            raise result
        return result

    async def run(self) -> None:
        """Takes the periodic ones. The period counts from the newest, so that restarts do not put them off."""
        self._running = True
        self._execution.conditions.notify()
        periodic = self._options.savepoints
        if periodic is None:
            return
        folder, every_ms = require_path(periodic.directory, "Savepoints"), to_ms(periodic.every, "every")
        last_ms = savepoints.last_taken_ms(folder, self._clock.now_ms())
        write = partial(savepoints.write_periodic, keep=periodic.keep)
        while True:
            due = asyncio.Event()
            alarm = self._clock.call_at(last_ms + every_ms, due.set)
            try:
                await due.wait()
            finally:
                alarm.cancel()
            try:
                await self._save(savepoints.periodic_path(folder, self._clock.now_ms()), write)
            except (CheckpointError, OSError) as error:
                if not self._coordinator.halted:
                    self._log.error("a periodic savepoint failed: %s", error)
            last_ms = self._clock.now_ms()

    async def _save(self, path: Path, write: Callable[[StoreImage, Path], set[str]]) -> None:
        seconds = to_seconds(self._options.timeout, "timeout")
        with anyio.move_on_after(seconds) as waiting:
            image = await self._image_at_rest()
        if waiting.cancelled_caught:
            raise CheckpointError(f"the savepoint timed out after {seconds:g} s: records were still in flight")
        with closing(image):
            savepoints.report_savepoint(self._log, path, await run_blocking(write, image, path))

    async def _image_at_rest(self) -> StoreImage:
        """Ordinary checkpoints go on while the channels empty."""
        execution = self._execution
        assert execution.store is not None
        with ExitStack() as pauses:
            for reader in execution.readers.values():
                reader.pause()
                pauses.callback(reader.resume)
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
