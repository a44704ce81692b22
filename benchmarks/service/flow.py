"""The flow, and its cost without a web server: python -m benchmarks.service.flow FORM EVENTS

It also runs on release 0.1, in the form `by-hand`.
"""

import asyncio
import gc
import sys
import tempfile
import time
from datetime import timedelta
from itertools import islice

from benchmarks.service.events import events, expected, plain
from flowlet import TTL, Checkpoints, EventTime, Flow, Job, agg, triggers, windows
from flowlet.connectors.app import Inbox

SENDERS, BULK_SENDERS, BULK = 200, 10, 100


def build(by_hand=False):
    flow, inbox = Flow("service"), Inbox() if by_hand else Inbox(id="id")
    stream = flow.source(inbox, name="events", time=EventTime("at", delay=600))
    if by_hand:
        once = stream.key_by("id").stateful_map(
            lambda seen, event: (True, None if seen else event), ttl=TTL(timedelta(days=1))
        )
        stream = once.filter(lambda event: event is not None)
    by_customer = stream.key_by("customer")
    totals = by_customer.aggregate(agg.Fields(events=agg.Count(), amount=agg.Sum("amount")), name="totals")
    stream.key_by(lambda event: (event.customer, event.meter)).aggregate(agg.Sum("amount"), name="meters")
    by_customer.aggregate(agg.Last(), name="last")
    hours = by_customer.window(windows.Tumbling(3600), trigger=triggers.OnWatermark(early=triggers.Count(1)))
    hours.table(agg.Sum("amount"), name="hours")
    totals.group_by(lambda row: "all").aggregate(agg.TopK(10, by=lambda row: row.value["amount"]), name="top")
    return flow, inbox


async def dump(job, **options):
    async def rows(name):
        return [row async for row in job.table(name).items(**options)]

    return plain(
        {
            "totals": [(key, value["events"], value["amount"]) for key, value in await rows("totals")],
            "meters": [(*key, value) for key, value in await rows("meters")],
            "last": [(key, value.id) for key, value in await rows("last")],
            "hours": [(*key, value) for key, value in await rows("hours")],
            "top": [(row.key, row.value["amount"]) for _, top in await rows("top") for row in top],
        }
    )


async def events_per_cpu_second(form, sent):
    (flow, inbox), remaining = build(form == "by-hand"), iter(sent)

    async def one_by_one():
        for event in remaining:
            await inbox.send(event)

    async def in_bulk():
        while some := list(islice(remaining, BULK)):
            await inbox.send_many(some)

    with tempfile.TemporaryDirectory() as directory:
        async with Job(flow, checkpoints=Checkpoints(directory)) as job:
            started = time.process_time()
            sender, senders = (in_bulk, BULK_SENDERS) if form == "bulk" else (one_by_one, SENDERS)
            await asyncio.gather(*(sender() for _ in range(senders)))
        seconds = time.process_time() - started
        if await dump(job) != expected(sent):
            raise SystemExit(f"{form}: the tables are wrong")
    return len(sent) / seconds


if __name__ == "__main__":
    made = events(int(sys.argv[2]))
    gc.freeze()  # A service would not hold its whole input.
    print(asyncio.run(events_per_cpu_second(sys.argv[1], made)))
