"""The flow. Nothing in it knows of retries, crashes or the number of web workers."""

import os
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from flowlet import Checkpoints, Flow, IngestionTime, Job, Restart, WindowResult, agg, windows
from flowlet.connectors.app import Inbox, Replies
from flowlet.connectors.files import JsonLinesSink

HOME = Path(os.environ.get("METERING_HOME", "state/metering"))
QUOTA = 100
PRICES = {"tokens": Decimal("0.002"), "gigabytes": Decimal("0.09")}

Name = Annotated[str, Field(min_length=1, max_length=200)]


class Request(BaseModel):
    id: Name  # The idempotency key. Each customer chooses their own.
    customer: Name


class Usage(Request):
    meter: Name
    amount: Annotated[Decimal, Field(gt=0, max_digits=18, decimal_places=6)]


class Decision(Request):
    allowed: bool
    left: int


def request_id(request: Request) -> tuple[str, str]:
    return request.customer, request.id


def check_quota(used: int | None, request: Request) -> tuple[int, Decision]:
    allowed = (used or 0) < QUOTA
    used = (used or 0) + allowed
    return used, Decision(id=request.id, customer=request.customer, allowed=allowed, left=QUOTA - used)


def invoice(month: WindowResult[str, Decimal]) -> dict[str, Any]:
    return {"customer": month.key, "from": month.start, "to": month.end, "total": month.value}


usage: Inbox[Usage] = Inbox(id=request_id)
requests: Inbox[Request] = Inbox(id=request_id)
decisions: Replies[Decision] = Replies(id=request_id)

# A record that a step fails on, such as one with a meter that has no price, is set aside, and the service goes on.
flow = Flow("metering", on_error="dead_letter", log_records=False)
flow.dead_letters.sink(JsonLinesSink(HOME / "dead_letters.jsonl"), name="dead letters")

asked = flow.source(requests, name="requests").key_by("customer")
asked.stateful_map(check_quota, name="quota").sink(decisions, name="decisions")

events = flow.source(usage, name="usage", time=IngestionTime())
charges = events.map(lambda event: (event.customer, event.amount * PRICES[event.meter]), name="price").key_by(0)
so_far = charges.aggregate(agg.Fields(events=agg.Count(), cost=agg.Sum(1)), name="so far")
months = charges.window(windows.Calendar("month", tz="UTC")).aggregate(agg.Sum(1), name="months")
months.map(invoice).sink(JsonLinesSink(HOME / "invoices.jsonl"), name="invoices")

job = Job(flow, checkpoints=Checkpoints(HOME / "job"), restart=Restart(3), shared=True)
totals = job.table(so_far)
