"""A flow with ids, answers, tables and a keyed feed. Two of them on one directory stand for two processes."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from flowlet import Checkpoints, EventTime, Flow, Job, agg, windows
from flowlet.connectors.app import Feed, Inbox, Replies


def order(id, user="ann", amount=1, ts=0):
    return {"id": id, "user": user, "amount": amount, "ts": ts}


def add_up(total, record):
    total = (total or 0) + record["amount"]
    return total, {"id": record["id"], "total": total}


class Shop:
    """`through` may put steps between the inbox and the rest. `keeping` are the options of Checkpoints."""

    def __init__(self, directory, through=lambda stream: stream, *, inbox=None, keeping=None, **options):
        self.inbox, self.replies, self.feed = inbox or Inbox(id="id"), Replies(id="id"), Feed(key="user")
        self.flow = Flow("shop")
        orders = through(self.flow.source(self.inbox, name="orders", time=EventTime("ts", unit="ms")))
        orders.sink(self.feed, name="feed")
        by_user = orders.key_by("user")
        by_user.stateful_map(add_up, name="add up").sink(self.replies, name="replies")
        totals = by_user.aggregate(agg.Sum("amount"), name="totals")
        seconds = by_user.window(windows.Tumbling(1)).table(agg.Count(), name="seconds")
        checkpoints = directory and Checkpoints(directory, **{"interval": None} | (keeping or {}))
        self.job = Job(self.flow, checkpoints=checkpoints, **options)
        self.totals, self.seconds = self.job.table(totals), self.job.table(seconds)

    async def total(self, user="ann"):
        return await self.totals.get(user, fresh=True)

    async def ask(self, *arguments, timeout=30, **fields):
        return (await self.inbox.ask(order(*arguments, **fields), self.replies, timeout))["total"]

    def keys(self, step):
        return self.job.metrics().steps[step].state_keys

    @property
    def checkpoints(self):
        return self.job.metrics().checkpoints.completed


class Gate:
    """An async step that holds records back while it is shut."""

    def __init__(self):
        self.open = asyncio.Event()
        self.arrived = 0

    async def call(self, record):
        self.arrived += 1
        await self.open.wait()
        return record

    def __call__(self, stream):
        return stream.map_async(self.call, name="gate")


@asynccontextmanager
async def sharing(directory, count=2, make=Shop, **options):
    """The first runs the job."""
    shops = [make(directory, shared=True, **options) for _ in range(count)]
    async with AsyncExitStack() as stack:
        for shop in shops:
            await stack.enter_async_context(shop.job)
        yield shops
