"""What goes by the clock: an inbox's ids, the answers to them, `IngestionTime`, and the drift of an idle source.

It was written with the clock set to 2020, so every test resumes it years later.
"""

import time
from datetime import UTC, datetime, timedelta

from flowlet import EventTime, IngestionTime, Job, agg, windows
from flowlet.connectors.app import Inbox, Replies

from .parts import AGES, Base, Script, die, reach, settle
from .records import Flat

YEAR = timedelta(days=365)
# More than share one timer.
MANY = 70


def set_clock_back():
    now_ns = time.time_ns
    shift_ns = now_ns() - int(datetime(2020, 1, 1, tzinfo=UTC).timestamp()) * 10**9
    time.time_ns = lambda: now_ns() - shift_ns
    time.time = lambda: time.time_ns() / 1e9


def orders(first, last):
    return [{"id": f"order {number}"} for number in range(first, last)]


def numbered(seen, order):
    return (seen or 0) + 1, {"id": order["id"], "answer": Flat(seen or 0, order["id"])}


class Stamped:
    def on_record(self, visit, ctx):
        ctx.emit((visit["id"], "stamped when it was sent", 0 <= ctx.timestamp_ms - visit["sent_ms"] < 3_600_000))


class Program(Base):
    def __init__(self, folder):
        super().__init__(folder)
        self.orders, self.replies = Inbox(id="id", remember=AGES), Replies("id")
        self.visits = Inbox(id="id", remember=timedelta(days=1))
        self.quiet = Script([1, 2, 3])
        self.answers = []
        ordered = self.flow.source(self.orders, name="orders").key_by(lambda order: "shop", name="shop")
        answers = ordered.stateful_map(numbered, name="numbered")
        answers.sink(self.replies, name="replies")
        visits = self.flow.source(self.visits, time=IngestionTime(), name="visits")
        idle = EventTime(lambda second: second, unit="s", idle_after=0.01)
        yearly = self.flow.source(self.quiet, time=idle, name="quiet").window(windows.Tumbling(YEAR))
        self.publish(
            {
                "orders": answers,
                "visits": visits.key_by("id", name="visitors").process(Stamped(), name="stamped"),
                "all orders": ordered.window(windows.Tumbling(AGES), time="processing").aggregate(
                    agg.Count(), name="all orders"
                ),
                "yearly": yearly.aggregate(agg.Collect(), name="yearly"),
            }
        )

    async def visit(self, *ids):
        await self.visits.send_many([{"id": each, "sent_ms": time.time_ns() // 10**6} for each in ids], durable=False)

    async def spill(self):
        await self.orders.send_many(orders(0, MANY))
        await self.visit(0, 1)

    async def journal(self):
        await self.orders.send_many(orders(MANY, MANY + 3))
        await self.orders.send_many(orders(MANY + 3, MANY + 4))

    async def queue_up(self):
        """The first of each fill the channels, so that the others stay in the source's own. Some are repeats."""
        await self.orders.send_many([*orders(100, 160), *orders(0, 1), *orders(100, 101)], durable=False)
        await self.visit(*range(2, 62), 1, 61)

    async def leave(self):
        set_clock_back()
        self.quiet.allowed = 3
        async with self.job(cache_bytes=1) as job:
            await self.spill()
            await settle(job)
        async with self.job() as job:
            await self.journal()
            await settle(job)
            self.gate.passes = 0
            await self.queue_up()
            await settle(job)
            await job.checkpoint()
            die()

    async def finish(self, checkpoints, **options):
        resumes = checkpoints.must_exist
        self.quiet.allowed = 3
        async with Job(self.flow, checkpoints=checkpoints, **options) as job:
            if resumes:  # Only the stored drift takes the watermark so far.
                await reach(job, lambda: job.metrics().steps["yearly"].records_out)
            else:
                for send in (self.spill, self.journal, self.queue_up):
                    await send()
            for order in [*orders(1, 2), *orders(MANY + 1, MANY + 2), *orders(159, 161)]:
                self.answers.append(f"answer | {(await self.orders.ask(order, self.replies))['answer'].number}")
            await self.orders.send_many(orders(0, 170))
            await self.visit(62)
            await self.orders.close()
            await self.visits.close()
            self.quiet.allowed = 4
            await job.wait()

    def result(self):
        return [*self.answers, *super().result()]
