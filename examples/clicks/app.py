"""The service. Run it as below, and open http://127.0.0.1:8000. The job's dashboard is at /flowlet.

uvicorn examples.clicks.app:app --timeout-graceful-shutdown 2

The flag is for clients of the streams under /live. A stream never ends by itself, and uvicorn would wait for it.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel

from flowlet import JobError, JobStatus
from flowlet.connectors.app import InboxClosed, InboxFull, InboxUnconfirmed
from flowlet.web import dashboard

from .job import LATEST, TOP, counts, feed, inbox, job, latest, top

ADMISSION_SECONDS = 0.25
REFRESH_SECONDS = 0.1

app = FastAPI(title="clicks", lifespan=job.lifespan)
app.mount("/flowlet", dashboard(job, token=os.environ.get("FLOWLET_TOKEN") or None))


class Count(BaseModel):
    page: str
    count: int


class Summary(BaseModel):
    top: list[Count]
    latest: list[str]


def ranking(leaders: dict[str, int] | None) -> list[Count]:
    return [Count(page=page, count=count) for page, count in (leaders or {}).items()]


@app.post("/clicks", status_code=204)
async def click(page: Annotated[str, Body(embed=True, max_length=200, pattern=r"\S")]) -> None:
    """204 means that the click survives any crash. After 429 or 503 it is safe to send it again."""
    try:
        await inbox.send(page, timeout=ADMISSION_SECONDS)
    except InboxFull:
        raise HTTPException(429, "too many clicks, and this one was not counted", {"Retry-After": "1"}) from None
    except InboxUnconfirmed:
        raise HTTPException(500, "it is unknown whether this click will be counted") from None
    except InboxClosed:
        raise HTTPException(503, "clicks are not being taken, and this one was not counted") from None


@app.get("/counts")
async def all_counts() -> list[Count]:
    return [Count(page=page, count=count) async for page, count in counts.items()]


@app.get("/count")
async def one_count(page: str) -> Count:
    return Count(page=page, count=await counts.get(page) or 0)


@app.get("/top")
async def top_ten() -> list[Count]:
    return ranking(await top.get(TOP))


@app.get("/summary")
async def summary() -> Summary:
    """What the page shows. It calls that live, so the last values of a job that is not running will not do."""
    if job.status is not JobStatus.RUNNING:
        raise HTTPException(503, f"the job's status is {job.status}")
    return Summary(top=ranking(await top.get(TOP)), latest=await latest.get(LATEST) or [])


@app.get("/live/counts", response_class=EventSourceResponse)
async def live_counts() -> AsyncIterator[Count]:
    async for page, count in counts.watch():
        yield Count(page=page, count=count or 0)


@app.get("/live/top", response_class=EventSourceResponse)
async def live_top_ten() -> AsyncIterator[list[Count]]:
    async for leaders in top.watch(TOP):
        yield ranking(leaders)
        await asyncio.sleep(REFRESH_SECONDS)  # The watch then skips to the newest value.


@app.get("/live/clicks", response_class=EventSourceResponse)
async def live_clicks() -> AsyncIterator[str]:
    async with feed.subscribe() as pages:
        async for page in pages:
            yield page


@app.get("/healthz")
async def health() -> JSONResponse:
    return JSONResponse({"status": job.status}, 200 if job.status is JobStatus.RUNNING else 503)


@app.get("/", include_in_schema=False)
async def live_page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.exception_handler(JobError)
async def job_is_down(request: Request, error: JobError) -> JSONResponse:
    return JSONResponse({"detail": f"the job's status is {job.status}"}, 503)


@app.exception_handler(RequestValidationError)
async def bad_request(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and fails on one that JSON cannot hold, such as half a surrogate pair."""
    return JSONResponse({"detail": [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]}, 422)
