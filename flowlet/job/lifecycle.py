"""A job's status, the connectors that follow it, and the request to stop."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from weakref import WeakSet

from flowlet.core.connector import Connector
from flowlet.core.errors import JobError, StepError
from flowlet.core.log import Log
from flowlet.core.status import JobStatus

if TYPE_CHECKING:
    from flowlet.observe.observer import Observer

_begun: "WeakSet[Lifecycle]" = WeakSet()


def running_with(connector: Connector) -> "list[Lifecycle]":
    return [each for each in list(_begun) if any(connector is own for own in each._followers.values())]


class Lifecycle:
    def __init__(self, connectors: Mapping[str, Connector], log: Log, observer: "Observer") -> None:
        self.status = JobStatus.CREATED
        self._connectors = connectors
        self._log = log
        self._observer = observer
        self._followers: dict[str, Connector] = {}

    def begin(self) -> None:
        """A connector that refuses the start hears no more of this job: it may be serving another."""
        self.move_to(JobStatus.STARTING)
        self._observer.begin()
        _begun.add(self)
        for name, connector in self._connectors.items():
            try:
                if any(other._observer.plan.graph.preview for other in running_with(connector)):
                    raise JobError("a collect is reading this source: wait for it, or build the flow a second time")
                connector.on_status(JobStatus.STARTING, None)
            except Exception as error:
                raise StepError(name, error) from error
            self._followers[name] = connector

    def move_to(self, status: JobStatus, failure: BaseException | None = None) -> None:
        if status is self.status:
            return
        self.status = status
        self._observer.note_status(status, failure)
        for name, connector in self._followers.items():
            try:
                connector.on_status(status, None if status is JobStatus.RESTARTING else failure)
            except Exception:  # The job must still stop, and the other connectors must still hear of it.
                self._log.for_step(name).exception("on_status(%s) failed", status)

    def end(self, outcome: JobStatus, failure: BaseException | None) -> None:
        self.move_to(outcome, failure)
        self._followers = {}
        _begun.discard(self)
        self._observer.end()


class StopRequest:
    """The deadline is in the loop's real time, whatever clock the job has."""

    def __init__(self) -> None:
        self.made = False
        self.drain = False
        self.overdue = False
        self._on_change: Callable[[], object] = lambda: None
        self._timer: asyncio.Handle | None = None
        # Kept here, because uvloop's handle for a delay of zero has no `when`.
        self._deadline = math.inf

    @property
    def seconds_left(self) -> float:
        return math.inf if self._timer is None else self._deadline - asyncio.get_running_loop().time()

    def call_on_change(self, callback: Callable[[], object]) -> None:
        self._on_change = callback

    def make(self, drain: bool, timeout: float) -> None:
        """A second request can only bring the deadline forward."""
        if not self.made:
            self.made, self.drain = True, drain
        if timeout < self.seconds_left:
            self.close()
            loop = asyncio.get_running_loop()
            self._deadline, self._timer = loop.time() + timeout, loop.call_later(timeout, self._expire)
        self._on_change()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _expire(self) -> None:
        self.overdue = True
        self._on_change()
