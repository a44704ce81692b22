"""Checkpoint, savepoint, stop and start."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
from starlette.exceptions import HTTPException

from flowlet.core.errors import FlowletError, brief
from flowlet.core.log import Log
from flowlet.core.masking import OwnWords
from flowlet.core.options import Place
from flowlet.core.status import ENDED, JobStatus
from flowlet.job.control import JobControl

from .responses import to_id

_SAVEPOINT_NAME = re.compile(r"[A-Za-z0-9_~][A-Za-z0-9._~-]{0,127}")
_AT_REST = {JobStatus.CREATED, *ENDED}
_STATUSES = {
    "checkpoint": {JobStatus.RUNNING, JobStatus.UNHEALTHY},
    "savepoint": {JobStatus.RUNNING, JobStatus.UNHEALTHY, *_AT_REST},
    "stop": set(JobStatus) - _AT_REST,
    "start": _AT_REST,
}
# The fields that each action's body may have, with their types.
FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "checkpoint": {},
    "savepoint": {"name": (str,)},
    "stop": {"drain": (bool,), "timeout": (int, float)},
    "start": {},
}


class Actions:
    """`in_worker` is for the dashboard of `flowlet run`, whose process `exits` with its job unless it stays up."""

    def __init__(
        self, savepoints: Place | None, stop_timeout: float = 10, *, in_worker: bool = False, exits: bool = False
    ) -> None:
        self._savepoints = savepoints
        self._stop_timeout = stop_timeout
        self._in_worker, self._exits = in_worker, exits
        self._started: set[JobControl] = set()
        self._under_way: set[asyncio.Task[Any]] = set()

    def offer(self, job: JobControl, refusal: str | None) -> dict[str, Any]:
        """Of the actions that fit its status, which are possible and why the others are not. `refusal` is for all."""
        fitting = [action for action in FIELDS if job.status in _STATUSES[action]]
        obstacles = {action: refusal or self._obstacle(job, action) for action in fitting}
        # No token would help. It is still not refused: a program may start a job without knowing that it has finished.
        if finished := job.finished_for_good:
            obstacles["start"] = _finished_for_good(job)
        return {
            "actions": [action for action, obstacle in obstacles.items() if obstacle is None],
            "unavailable": {action: OwnWords(obstacle) for action, obstacle in obstacles.items() if obstacle},
            "finished_for_good": finished,
            "exits": self._exits,
        }

    def note_exit(self) -> None:
        self._exits = True

    async def take(self, job: JobControl, action: str, body: bytes) -> dict[str, Any]:
        arguments = _arguments(action, body)
        if obstacle := self._obstacle(job, action):
            raise HTTPException(409, OwnWords(obstacle))
        if job.status not in _STATUSES[action]:
            problem = f"a {action} is not possible while the status of {job.name!r} is {job.status}"
            raise HTTPException(409, OwnWords(problem))
        Log(job.name).info("the dashboard was asked for a %s", action)
        # A task of its own, since a request that is cancelled must not abort a job that it is starting.
        task: asyncio.Task[dict[str, Any]] = asyncio.create_task(getattr(self, f"_{action}")(job, **arguments))
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
        return await asyncio.shield(task)

    async def stop_what_was_started(self) -> None:
        for job in list(self._started):
            with suppress(FlowletError):  # The job has logged it.
                await job.stop()

    def _obstacle(self, job: JobControl, action: str) -> str | None:
        """What forbids it whatever the job is doing."""
        if action in ("checkpoint", "savepoint") and job.settings.checkpoints is None:
            return f"the job {job.name!r} has no checkpoints: give it checkpoints=Checkpoints(directory), or --state"
        if action == "savepoint" and self._savepoints is None:
            return "the dashboard has no folder for savepoints: give it savepoints=, or --http-savepoints"
        if action == "start" and self._exits:
            return "a worker ends with its job, unless it has --stay-up: run the command again"
        if action in ("stop", "start") and job.settings.shared and not self._in_worker:
            return f"the job {job.name!r} is shared, and a {action} would reach only one of its processes"
        return None

    async def _checkpoint(self, job: JobControl) -> dict[str, Any]:
        return asdict(await job.checkpoint())

    async def _savepoint(self, job: JobControl, name: str | None = None) -> dict[str, Any]:
        assert self._savepoints is not None
        if name is None:
            name = f"{to_id(job.name)[:64]}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}".lstrip("-")
        if not _SAVEPOINT_NAME.fullmatch(name):
            rule = "up to 128 letters, digits, dots, hyphens and underscores, and does not begin with a dot or hyphen"
            raise HTTPException(400, f"a savepoint's name has {rule}. {brief(name)} is not one")
        path = self._savepoints / name
        if isinstance(path, Path) and os.path.lexists(path):  # Also a link, which could lead out of the folder.
            raise HTTPException(409, f"the savepoint {name!r} already exists: choose another name")
        await job.savepoint(path)
        return {"name": name, "path": str(path)}

    async def _stop(self, job: JobControl, drain: bool = False, timeout: float | None = None) -> dict[str, Any]:
        await job.stop(drain, self._stop_timeout if timeout is None else timeout)
        return {"status": job.status}

    async def _start(self, job: JobControl) -> dict[str, Any]:
        self._started.add(job)
        await job.start()
        # Only a start reads the store. A job that had finished publishes what may be left, and ends.
        notice = {"notice": OwnWords(_finished_for_good(job))} if job.finished_before else {}
        return {"status": job.status, **notice}


def _finished_for_good(job: JobControl) -> str:
    remote = " and its remote" if job.settings.checkpoints and job.settings.checkpoints.remote else ""
    return (
        f"the job {job.name!r} has finished for good, because its input has ended or it was drained. "
        f"To run it again, rewind it, or empty its state directory{remote}"
    )


def _arguments(action: str, body: bytes) -> dict[str, Any]:
    try:
        arguments = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from error
    if not isinstance(arguments, dict):
        raise HTTPException(400, "the body must be a JSON object, or empty")
    fields = FIELDS[action]
    for name, value in arguments.items():
        if name not in fields:
            known = " and ".join(fields) or "none"
            raise HTTPException(400, f"a {action} has no field {brief(name)}: it takes {known}")
        if type(value) not in fields[name]:
            raise HTTPException(400, f"{name} must be a {fields[name][-1].__name__}, not {brief(value)}")
    return arguments
