"""The service. Run it as below, and open http://127.0.0.1:8000/docs. The job's dashboard is at /flowlet.

pip install -e '.[web]' 'fastapi>=0.135'
uvicorn examples.metering.app:app --workers 4 --timeout-graceful-shutdown 2
"""

from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel

from flowlet import JobError
from flowlet.connectors.app import InboxClosed, InboxFull, NoReply
from flowlet.web import dashboard

from .job import Decision, Request, Usage, decisions, job, requests, totals, usage

TIMEOUT = 2

app = FastAPI(title="metering", lifespan=job.lifespan)
app.mount("/flowlet", dashboard(job))


class Total(BaseModel):
    events: int = 0
    cost: Decimal = Decimal(0)


@app.post("/usage", status_code=204)
async def report(events: Annotated[list[Usage], Body(max_length=1000)]) -> None:
    """After 204 each event counts exactly once, or is a dead letter if its meter has no price.

    After any failure, send the same events again.
    """
    await usage.send_many(events, TIMEOUT)


@app.post("/quota")
async def spend(request: Request) -> Decision:
    """A request that is repeated gets the same decision."""
    return await requests.ask(request, decisions, TIMEOUT)


@app.get("/usage/{customer}")
async def total(customer: str) -> Total:
    """It includes every event that has had its 204, from whichever worker."""
    return Total(**await totals.get(customer, fresh=True) or {})


@app.get("/usage/{customer}/live", response_class=EventSourceResponse)
async def live(customer: str) -> AsyncIterator[Total]:
    async for value in totals.watch(customer):
        yield Total(**value or {})


@app.exception_handler(InboxFull)
@app.exception_handler(InboxClosed)
@app.exception_handler(NoReply)
@app.exception_handler(JobError)
async def try_again(_: object, error: Exception) -> JSONResponse:
    """With ids it does not matter whether the first try has counted."""
    return JSONResponse({"detail": "try again"}, 429 if isinstance(error, InboxFull) else 503, {"Retry-After": "1"})


@app.exception_handler(RequestValidationError)
async def bad_request(_: object, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and fails on one that JSON cannot hold, such as NaN."""
    return JSONResponse({"detail": [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]}, 422)
