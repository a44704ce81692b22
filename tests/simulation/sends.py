"""Confirmed sends. Each must count once, and in the era of its send, however long the job is down."""

import asyncio
from contextlib import suppress

from flowlet import IngestionTime, agg, windows
from flowlet.connectors.app import Inbox, InboxClosed

from .keyed_steps import digest
from .line import Line
from .world import ERA_SECONDS, Promises

_ERA_MS = ERA_SECONDS * 1000


class Sender:
    """Sends its records once each, going on from what the job has kept. Each carries the era in which it is sent.

    With ids it knows only what was confirmed, and sends all the rest again, and a few more.
    """

    def __init__(self, world, records):
        self._world = world
        self._most_at_once = world.random.choice([1, 2, 6])
        self._records = records
        self._ids = {"id": 3, "remember": 10_000 * ERA_SECONDS} if world.random.random() < 0.5 else {}
        self._confirmed = Promises(world, "send")
        # By process.
        self._inboxes, self._kept = {}, {}

    def new_inbox(self):
        sender, process = self, self._world.process

        class Watched(Inbox):
            async def open(self, context):
                sender._confirmed.resume({"": context.positions.get("", 0)})
                sender._kept.setdefault(process, context.positions.get("", 0))
                await super().open(context)

        self._inboxes[process] = Watched(**self._ids)
        return self._inboxes[process]

    async def run(self):
        world, process = self._world, self._world.process
        inbox, sent = self._inboxes[process], self._kept.get(process, len(self._records))
        if self._ids and sent and process in self._kept:
            sent = max(0, self._confirmed.reached("") - world.random.randrange(3))
            world.note("sends again with ids")
        last = min(len(self._records), sent + process.ration)
        with suppress(InboxClosed):
            while sent < last:
                group = self._records[sent : sent + world.random.randint(1, self._most_at_once)]
                era = int(world.loop.now // ERA_SECONDS)
                sends = (inbox.send((key, era, [value], id)) for id, (key, _, value) in enumerate(group, sent))
                for refusal in filter(None, await asyncio.gather(*sends, return_exceptions=True)):
                    raise refusal
                if world.dead:
                    return
                sent += len(group)
                self._confirmed.make({"": sent})
                world.note("confirmed", sent)
                process.just_read.set()
                if process.doomed_stage and world.random.random() < 0.15:
                    world.crash("confirmed")
            if sent == len(self._records):
                await inbox.close()


def _eras_late(records, at_ms):
    return [(key, at_ms // _ERA_MS - era, value) for key, era, [value], _ in records]


class _AtTheEndOfTheEra:
    def on_record(self, record, ctx):
        ctx.list(f"era {ctx.now_ms // _ERA_MS}").append(record)
        ctx.set_timer(at_ms=(ctx.now_ms // _ERA_MS + 1) * _ERA_MS - 1, time="processing")

    def on_timer(self, timer, ctx):
        records = ctx.list(f"era {timer.at_ms // _ERA_MS}")
        for record in _eras_late(records, timer.at_ms):
            ctx.emit(record)
        records.clear()


def _spend(record):
    """Changes its input, so a record that is stored too late shows."""
    key, _, values, _ = record
    return key, 0, values.pop()


def _into_state(world, sender, records):
    """No step follows the clock, so most confirmations extend a checkpoint."""

    def build(life):
        return life.flow.source(sender.new_inbox()).map(_spend)

    world.note("sends meet state")
    state = digest(world.random, Line("sends", records, build, ordered=True))
    return Line("sends that meet state", state.records, lambda life: state.build(life, build(life)), ordered=True)


def confirmed_sends(world, count):
    random = world.random
    records = [(random.randrange(3), 0, random.randint(1, 9999)) for _ in range(count)]
    sender, slow = Sender(world, records), random.random() < 0.5
    if random.random() < 0.5:
        return sender, _into_state(world, sender, records)
    meets = random.choice(["a timer", "a processing-time window", "IngestionTime", "IngestionTime in mid-stream"])

    async def linger(record):
        await world.linger(0.004)
        return record

    def build(life):
        stream = life.flow.source(sender.new_inbox(), time=IngestionTime() if meets == "IngestionTime" else None)
        if slow:
            stream = stream.map_async(linger, concurrency=2)
        if meets == "a timer":
            return stream.key_by(0).process(_AtTheEndOfTheEra(), **life.layout())
        if meets == "IngestionTime in mid-stream":
            stream = stream.assign_time(IngestionTime())
        time = "processing" if meets == "a processing-time window" else "event"
        eras = stream.key_by(0).window(windows.Tumbling(ERA_SECONDS), time=time)
        results = eras.aggregate(agg.Collect(), **life.layout())
        return results.flat_map(lambda result: _eras_late(result.value, result.start_ms))

    world.note(f"sends meet {meets}")
    return sender, Line(f"sends that meet {meets}{', slowly' * slow}", records, build)
