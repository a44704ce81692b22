"""The handlers, on either store. SERVICE_STATE names a state directory, or SERVICE_DSN a database."""

import os
from contextlib import asynccontextmanager
from decimal import Decimal

from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.service.events import Event

if "SERVICE_DSN" in os.environ:
    from benchmarks.service.on_postgres import Store
else:
    from benchmarks.service.on_flowlet import Store

store = Store()


@asynccontextmanager
async def lifespan(app):
    async with store.open():
        yield


app = FastAPI(lifespan=lifespan)


class Total(BaseModel):
    customer: str
    events: int
    amount: Decimal


@app.post("/events", status_code=204)
async def add(events: list[Event]) -> None:
    await store.add(events)


@app.get("/customers/{customer}")
async def total(customer: str) -> Total:
    events, amount = await store.total(customer) or (0, 0)
    return Total(customer=customer, events=events, amount=amount)


@app.get("/top")
async def top() -> list[Total]:
    return [Total(customer=customer, events=events, amount=amount) for customer, events, amount in await store.top()]


@app.get("/dump")
async def dump() -> dict:
    return await store.dump()
