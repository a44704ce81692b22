"""A job that has been rewound, has dropped and migrated state, and is killed while it fills steps from a table.

It resumes with all those options still set, and none may act again. Its run that never stopped has the same history,
without the kill.
"""

from datetime import UTC, datetime

from flowlet import Checkpoints, EventTime, Flow, Job, agg, windows

from .parts import NARROW, Base, Script, die, reach, settle

REWOUND = datetime.fromtimestamp(20, UTC)
# A sale is a shop and a second. The last is from before the rewind, and is skipped.
SALES = [*[(second * 7 % 60, second) for second in range(160)], (0, 5)]
UPGRADE_AT = 101


def to_cents(euros):
    return euros * 100


def to_count(euros):
    return euros % 7


def count(seen, sale):
    return (seen or 0) + 1, (sale, seen)


class Last:
    def __init__(self, factor):
        self.factor = factor

    def on_record(self, sale, ctx):
        ctx.emit((sale, ctx.value("amount").get(), ctx.value("second").get()))
        ctx.value("amount").set(sale[1] * self.factor)
        ctx.value("second").set(sale[1])


class Program(Base):
    def build(self, *, upgraded):
        self.flow, self.source = Flow("format 2"), Script(SALES)
        factor, migrate = (100, {"migrate": to_cents}) if upgraded else (1, {})
        sales = self.flow.source(self.source, time=EventTime(1, unit="s"), name="sales")
        shops = sales.key_by(0, name="shops")
        totals = shops.aggregate(agg.Sum(lambda sale: sale[1] * factor), name="totals", **migrate)
        # The queue of a Max has a front, which that of a Count has not.
        aggregator = agg.Count() if upgraded else agg.Max(1)
        counting = {"migrate": to_count} if upgraded else {}
        named = {"migrate": {"amount": to_cents}} if upgraded else {}
        results = {
            "counted": shops.stateful_map(count, name="counted"),
            "last": shops.process(Last(factor), name="last", **named),
            "sliding": sales.window(windows.Sliding(40, 4)).aggregate(aggregator, name="sliding", **counting),
            "doubled": totals.map_values(lambda total: 2 * total, name="doubled").changes(),
        }
        followed = totals
        if upgraded:
            followed = totals.filter(lambda row: row.value > 9000, name="large")
        # It comes to follow another table, and has to give up the rows which that lacks.
        results["moved"] = followed.map_values(str, name="moved").changes()
        self.publish(results)

    async def run_until(self, sales, **options):
        self.build(upgraded=False)
        self.source.allowed = sales
        async with Job(self.flow, checkpoints=Checkpoints(self.folder / "state"), **options) as job:
            await reach(job, lambda: job.metrics().steps["sales"].watermark_ms == SALES[sales - 1][1] * 1000)

    async def begin(self):
        await self.run_until(30)
        await self.run_until(50, rewind_to=REWOUND)
        await self.run_until(UPGRADE_AT, rewind_to=REWOUND, drop_state=["counted"])

    def upgraded(self, checkpoints, **options):
        self.build(upgraded=True)
        options["drop_state"] = ["counted", *options.get("drop_state", ())]
        return Job(self.flow, checkpoints=checkpoints, rewind_to=REWOUND, **options)

    async def leave(self):
        await self.begin()
        checkpoints = Checkpoints(self.folder / "state", interval=None)
        self.gate.passes = 0
        async with self.upgraded(checkpoints, **NARROW) as job:
            await settle(job)
            await job.checkpoint()
            die()

    async def finish(self, checkpoints, **options):
        if not checkpoints.must_exist:
            await self.begin()
        async with self.upgraded(checkpoints, **options) as job:
            await job.wait()
