"""The routes."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from flowlet.checkpoint.options import require_place
from flowlet.core.errors import FlowError, FlowletError, JobError, brief, type_name
from flowlet.core.status import JobStatus
from flowlet.job.control import JobControl
from flowlet.job.job import Job, control_of
from flowlet.observe.folding import users_steps
from flowlet.observe.prometheus import JobCollector

from . import records, series
from .actions import FIELDS, Actions
from .configuration import configuration
from .figures import Json, Present
from .redirects import RelativeRedirects
from .responses import json_response, to_id
from .security import Guard, SecurityHeaders

_STATIC = Path(__file__).with_name("static")
_LARGEST_BODY_BYTES = 4096
# What `generate_latest` writes. The library's name for it differs between its versions.
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SERIES_SECONDS = 180
_NOT_IN_THE_WAY = {JobStatus.RUNNING, JobStatus.CREATED, JobStatus.STOPPED, JobStatus.FINISHED}


def dashboard(*jobs: Job, token: str | None = None, savepoints: str | Path | None = None) -> Starlette:
    """An app that shows these jobs, to mount under any prefix on the event loop that runs them.

    Without `token` anyone who reaches it can read, and nobody can act. With one, everything but the probes needs it.
    `savepoints` is the folder or URL under which the savepoint action writes. The jobs' names must differ.

    A job that is not running can be started from the page, unless it is shared. The app's lifespan stops the jobs that
    it started, but a mounted app gets no lifespan: call `job.stop()` at the end of your own. TLS, and the check of the
    Host header that stops DNS rebinding, are left to the service that mounts it.

    The token counts only in the Authorization header. The page keeps it in the tab's session storage, which other pages
    of the same origin can read. Only that origin may frame the page, which needs a browser from 2024 or later. Each
    visible tab asks once a second, on the jobs' event loop. Rates cover the last five seconds.
    """
    folder = None if savepoints is None else require_place(savepoints, "the dashboard's savepoints")
    for job in jobs:
        if not isinstance(job, Job):
            raise FlowError(f"dashboard takes jobs, as in dashboard(Job(flow), other), not a {type_name(job)}")
    return make_app([control_of(job) for job in jobs], Guard(token), Actions(folder))


def make_app(jobs: Sequence[JobControl], guard: Guard, actions: Actions) -> Starlette:
    api = _Api(jobs, guard, actions)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await actions.stop_what_was_started()

    async def page(request: Request) -> Response:
        return FileResponse(_STATIC / "index.html")

    return Starlette(
        routes=[Route("/", page), Mount("/static", StaticFiles(directory=_STATIC)), *api.routes()],
        middleware=[Middleware(SecurityHeaders), Middleware(RelativeRedirects)],
        exception_handlers={HTTPException: _refusal, FlowletError: _refusal, Exception: _fault},
        lifespan=lifespan,
    )


class _Api:
    """Every handler is a coroutine, so that it reads a job on the job's own loop."""

    def __init__(self, jobs: Sequence[JobControl], guard: Guard, actions: Actions) -> None:
        for name, count in Counter(job.name for job in jobs).items():
            if count > 1:
                raise FlowError(f"the dashboard has {count} jobs named {name!r}: give each flow a name of its own")
        for job in jobs:
            configuration(job)  # Learns its secrets before any error can show one.
        self._jobs = {to_id(job.name): job for job in jobs}
        self._guard = guard
        self._actions = actions
        self._collector = JobCollector(*jobs)

    def routes(self) -> list[Route]:
        return [
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/metrics", self._metrics),
            self._reading("/api/jobs", self._all_jobs),
            self._reading("/api/process", lambda request: series.process(self._jobs.values(), _seconds(request))),
            self._of_a_job("", self._job_in_full),
            self._of_a_job("/checkpoints", records.checkpoints),
            self._of_a_job("/timeline", records.timeline),
            self._of_a_job("/errors", records.errors),
            self._of_a_job("/config", configuration),
            self._of_a_job("/workers", lambda job: Present(job).workers()),
            self._of_a_job("/user-metrics", lambda job: {"metrics": Present(job).user_metrics()}),
            self._reading("/api/jobs/{job}/series", lambda r: series.job_series(self._job(r), _seconds(r))),
            self._reading("/api/jobs/{job}/steps/{step}", self._step_in_full),
            self._reading(
                "/api/jobs/{job}/steps/{step}/series",
                lambda r: series.step_series(self._job(r), self._step(r), _seconds(r)),
            ),
            *map(self._acting, FIELDS),
        ]

    def _reading(self, path: str, read: Callable[[Request], Awaitable[Json]]) -> Route:
        async def endpoint(request: Request) -> Response:
            self._guard.allow_reading(request)
            await self._refresh()
            return json_response(await read(request))

        return Route(path, endpoint)

    async def _refresh(self) -> None:
        for job in self._jobs.values():
            await job.refresh()

    def _of_a_job(self, path: str, view: Callable[[JobControl], Json]) -> Route:
        async def read(request: Request) -> Json:
            return view(self._job(request))

        return self._reading(f"/api/jobs/{{job}}{path}", read)

    def _acting(self, action: str) -> Route:
        async def endpoint(request: Request) -> Response:
            self._guard.allow_acting(request)
            return json_response(await self._actions.take(self._job(request), action, await _body(request)))

        return Route(f"/api/jobs/{{job}}/{action}", endpoint, methods=["POST"])

    async def _health(self, request: Request) -> Response:
        """A job that waits for a server is alive: a new process would only wait too."""
        return _probe(all(job.status is not JobStatus.FAILED for job in self._jobs.values()))

    async def _readiness(self, request: Request) -> Response:
        statuses = {job.status for job in self._jobs.values()}
        return _probe(JobStatus.RUNNING in statuses and statuses <= _NOT_IN_THE_WAY)

    async def _metrics(self, request: Request) -> Response:
        self._guard.allow_reading(request)
        await self._refresh()
        # As a media type, older versions of Starlette would give it a second charset.
        return Response(generate_latest(self._collector), headers={"Content-Type": _METRICS_TYPE})

    async def _all_jobs(self, request: Request) -> Json:
        jobs = [Present(job).summary() | self._offer(job) for job in self._jobs.values()]
        return {"jobs": jobs, "read_only": self._guard.read_only}

    def _job_in_full(self, job: JobControl) -> Json:
        present = Present(job)
        return present.summary() | self._offer(job) | present.graph()

    async def _step_in_full(self, request: Request) -> Json:
        return Present(self._job(request)).step_in_full(self._step(request))

    def _offer(self, job: JobControl) -> Json:
        return self._actions.offer(job, self._guard.refusal)

    def _job(self, request: Request) -> JobControl:
        wanted = request.path_params["job"]
        if wanted not in self._jobs:
            raise HTTPException(404, f"no job has the id {brief(wanted)}")
        return self._jobs[wanted]

    def _step(self, request: Request) -> str:
        job, wanted = self._job(request), request.path_params["step"]
        for name in users_steps(job.plan):
            if to_id(name) == wanted:
                return name
        raise HTTPException(404, f"no step of {job.name!r} has the id {brief(wanted)}")


async def _body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        if len(body) + len(part) > _LARGEST_BODY_BYTES:
            raise HTTPException(413, f"the body has more than {_LARGEST_BODY_BYTES:,} bytes, which is the limit")
        body += part
    return body


def _seconds(request: Request) -> int:
    given = request.query_params.get("seconds", str(_SERIES_SECONDS))
    if not (given.isdecimal() and len(given) < 10):
        raise HTTPException(400, f"seconds must be a whole number of up to nine digits, not {brief(given)}")
    return int(given)


def _probe(ok: bool) -> Response:
    """It needs no token, so it names nothing."""
    return json_response({"ok": ok}, 200 if ok else 503)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    status = 400 if isinstance(error, FlowError) else 409 if isinstance(error, JobError) else 500
    return json_response({"error": str(error)}, status)


async def _fault(request: Request, error: Exception) -> Response:
    """The page takes an answer that is not JSON for a proxy's, and would say that the server is gone."""
    return json_response({"error": f"the dashboard failed with a {type_name(error)}: see the server's log"}, 500)
