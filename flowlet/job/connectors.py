"""Opens and closes a run's sources and sinks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass

import anyio

from flowlet.core.errors import StateError, StepError
from flowlet.delivery.committer import Committer
from flowlet.runtime.execution import Execution

from .lifecycle import StopRequest

LONGEST_CLOSE_SECONDS = 10.0
_SHORTEST_CLOSE_SECONDS = 1.0


def blame(step: str, error: BaseException) -> Exception:
    """One error that names a step, never a nest of exception groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error if isinstance(error, StepError | StateError) else StepError(step, error)


def really_cancelled(*, in_jobs_task: bool) -> bool:
    """User code also raises CancelledError by awaiting something that was cancelled. The job must not just vanish."""
    task = asyncio.current_task() if in_jobs_task else None
    return anyio.current_effective_deadline() <= anyio.current_time() or (task is not None and task.cancelling() > 0)


@contextmanager
def blaming(step: str, fail: Callable[[Exception], None], *, in_jobs_task: bool = False) -> Iterator[None]:
    """Hands whatever a step raises to `fail`. Only the job's own cancellation and the program's end pass on."""
    try:
        yield
    except asyncio.CancelledError as error:
        if really_cancelled(in_jobs_task=in_jobs_task):
            raise
        fail(blame(step, error))
    except (KeyboardInterrupt, SystemExit) as error:
        fail(blame(step, error))
        raise
    except GeneratorExit:
        raise
    except BaseException as error:
        fail(blame(step, error))


def _raise(error: Exception) -> None:
    raise error


@dataclass
class Connectors:
    _execution: Execution
    _committers: Mapping[str, Committer]
    _stop: StopRequest
    _fail: Callable[[Exception], None]

    async def open(self, stack: AsyncExitStack, *, only_to_publish: bool, sources: bool) -> None:
        """Sources open first, so that no sink has touched its target when one of them fails to."""
        for step in sorted(self._execution.plan.steps.values(), key=lambda step: not step.is_source):
            connector, committer = step.node.connector, self._committers.get(step.name)
            reader = self._execution.readers.get(step.name)
            if connector is None or not step.here or (reader and (reader.ended or not sources)):
                continue
            if only_to_publish and (committer is None or committer.done):
                continue
            closer = reader.source.close_for_job if reader else connector.close
            stack.push_async_callback(self._close, step.name, closer)
            opener: Callable[..., Awaitable[object]] = (reader or committer or connector).open
            log = self._execution.environment.log.for_step(step.name)
            with blaming(step.name, _raise, in_jobs_task=True), log.serving_connector():
                await opener()

    async def _close(self, step: str, close: Callable[[], Awaitable[None]]) -> None:
        seconds = max(_SHORTEST_CLOSE_SECONDS, min(LONGEST_CLOSE_SECONDS, self._stop.seconds_left))
        log = self._execution.environment.log.for_step(step)
        with (
            anyio.move_on_after(seconds, shield=True) as scope,
            blaming(step, self._fail, in_jobs_task=True),
            log.serving_connector(),
        ):
            await close()
        if scope.cancelled_caught:
            log.warning("gave up on close() after %.1f s", seconds)
