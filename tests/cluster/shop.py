"""Flows for real workers. Each finds its files in the folder that the environment names."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from flowlet import Chunk, EventTime, Flow, IngestionTime, SideOutput, Source, agg, windows
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.connectors.app import Inbox
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from tests.helpers import read_json_lines, write_json_lines

VARIABLE = "SHOP_FOLDER"
ORDERS = [
    {"id": number, "item": f"item {number * 7 % 23}", "amount": number % 9, "ts": 10_000 + 10 * number}
    for number in range(1200)
]
LARGE = SideOutput("large")


def set_up(folder, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(folder))
    write_json_lines(folder / "prices.jsonl", [[f"item {number}", number] for number in range(20)])
    for name, orders in zip(("east", "north", "south", "west"), (ORDERS[start::4] for start in range(4))):
        write_json_lines(folder / f"orders-{name}.jsonl", orders)


def output(folder):
    return sorted(read_json_lines(folder / "out.jsonl"), key=repr)


class Rationed(Source):
    """Four splits of the orders. It reads as many as the file `allowed` says, and ends if that is more than all."""

    divisible = True

    def __init__(self, allowed):
        self._allowed = allowed

    async def open(self, context):
        self._splits = [split for split in "0123" if context.owns(split)]
        for split in self._splits:
            context.add_split(split)

    async def read(self, context):
        while True:
            allowed = int(self._allowed.read_text() or 0)
            for split in self._splits:
                own, read = ORDERS[int(split) : allowed : 4], context.positions.get(split, 0)
                if len(own) > read:
                    yield Chunk(own[read:], len(own), split=split)
            if allowed > len(ORDERS):
                return
            await asyncio.sleep(0.01)


class Bundle:
    def on_broadcast(self, pair, prices):
        prices[pair[0]] = pair[1]

    def on_record(self, order, ctx):
        ctx.list("ids").append((order["ts"], order["id"]))
        ctx.set_timer(at_ms=order["ts"] // 4000 * 4000 + 4000)
        if order["amount"] == 8:
            ctx.emit((order["id"], ctx.broadcast.get(ctx.key)), to=LARGE)

    def on_timer(self, timer, ctx):
        ctx.emit((ctx.key, timer.at_ms, sorted(number for ts, number in ctx.list("ids") if ts < timer.at_ms)))


async def doubled(order):
    await asyncio.sleep(0)
    return 2 * order["id"]


def every_step(folder, source):
    flow = Flow("shop")
    prices = flow.source(JsonLinesSource(folder / "prices.jsonl"), preload=True)
    orders = flow.source(source, time=EventTime("ts", unit="ms"), name="orders")
    items, table = orders.key_by("item"), prices.key_by(0).aggregate(agg.Last(1))
    bundles = items.connect(prices.broadcast()).process(Bundle(), parallelism=2)
    pairs = items.interval_join(orders.filter(lambda order: order["amount"] == 1).key_by("item"), lower=0, upper=1)

    def rows(stream, assigner, aggregator):
        return stream.window(assigner).aggregate(aggregator).map(lambda each: (each.key, each.start_ms, each.value))

    results = {
        "tumbling": rows(items, windows.Tumbling(2), agg.Sum("amount")),
        "sliding": rows(items, windows.Sliding(3, every=1), agg.Fields(n=agg.Count(), last=agg.Last("id"))),
        "session": rows(orders.key_by("amount"), windows.Session(0.05), agg.Count()),
        "collected": rows(items, windows.Tumbling(5), agg.Collect("id")),
        "whole": rows(orders, windows.Tumbling(1), agg.Max("id")),
        "joined": pairs.map(lambda pair: (pair[0]["id"], pair[1]["id"])),
        "priced": items.lookup(table).map(lambda found: (found[0]["id"], found[1])),
        "numbered": items.stateful_map(lambda seen, order: ((seen or 0) + 1, (order["item"], seen))),
        "bundles": bundles,
        "large": bundles.side_output(LARGE),
        "async": orders.rebalance().map_async(doubled),
        "inverse": orders.map(lambda order: 8 // order["amount"], on_error="dead_letter"),
        "failed": flow.dead_letters.map(lambda failure: failure.record["id"]),
    }
    first, *others = (stream.map(lambda row, name=name: (name, row)) for name, stream in results.items())
    first.union(*others).sink(JsonLinesSink(folder / "out.jsonl"))
    return flow


def from_files(folder):
    return every_step(folder, JsonLinesSource(folder / "orders-*.jsonl"))


def rationed(folder):
    return every_step(folder, Rationed(folder / "allowed"))


def counts(folder):
    """With a file `rebalanced`, one more exchange. With `poison`, it fails once."""

    def count(seen, order):
        if order["id"] == 700 and (folder / "poison").exists():
            (folder / "poison").unlink()
            raise ValueError("poisoned")
        return (seen or 0) + 1, (order["item"], (seen or 0) + 1)

    flow = Flow("counts")
    orders = flow.source(Rationed(folder / "allowed"), name="orders")
    orders = orders.rebalance().map(dict) if (folder / "rebalanced").exists() else orders
    orders.key_by("item").stateful_map(count, name="count").sink(JsonLinesSink(folder / "out.jsonl"), name="out")
    return flow


def migrating(folder):
    def convert(seen):
        if seen == 2:  # Of the first 24 orders, only one item has two.
            raise ValueError("unexpected")
        return seen + 100

    flow = Flow("counts")
    by_item = flow.source(Rationed(folder / "allowed"), name="orders").key_by("item")
    by_item.stateful_map(max, name="count", migrate=convert).sink(JsonLinesSink(folder / "out.jsonl"), name="out")
    return flow


def sums(folder):
    """With a file `counting`, another aggregator."""
    flow = Flow("sums")
    orders = flow.source(Rationed(folder / "allowed"), time=EventTime("ts", unit="ms"), name="orders")
    aggregator = agg.Count() if (folder / "counting").exists() else agg.Sum("amount")
    results = orders.key_by("item").window(windows.Tumbling(1)).aggregate(aggregator, name="window")
    results.map(lambda each: (each.key, each.start_ms, each.value)).sink(JsonLinesSink(folder / "out.jsonl"))
    return flow


def logs(folder):
    """With a file `follow`, it follows."""

    async def let_through(line):
        while line == "held" and (folder / "allowed").read_text() != "1":
            await asyncio.sleep(0.01)
        return line

    flow = Flow("logs")
    lines = flow.source(JsonLinesSource(folder / "log-*.jsonl", follow=(folder / "follow").exists()))
    lines.map_async(let_through, concurrency=2).sink(JsonLinesSink(folder / "out.jsonl"))
    return flow


def ticking(folder):
    """Its checkpoints are slower than the ticks of its watermark."""

    async def write(writer, manifest, write=CheckpointWriter.write):
        await asyncio.sleep(0.06)
        await write(writer, manifest)

    @asynccontextmanager
    async def slow_disk():
        with patch.object(CheckpointWriter, "write", write):
            yield

    flow = Flow("ticking")
    flow.resource(slow_disk)
    orders = flow.source(Rationed(folder / "allowed"), time=IngestionTime()).key_by("item")
    orders.window(windows.Tumbling(0.01)).aggregate(agg.Collect("id")).for_each(bool)
    return flow


def with_an_inbox(folder):
    flow = Flow("inbox")
    flow.source(Inbox(), name="requests").for_each(print)
    return flow


def of_format_1(folder):
    from tests.operations import format_1_killed

    program = format_1_killed.Program(folder / "published.txt")
    program.prices.allow(len(format_1_killed.PRICES) + 1)
    program.orders.allow(len(format_1_killed.ORDERS) + (folder / "end").exists())
    return program.flow


def __getattr__(name):
    if not name.endswith("_flow"):
        raise AttributeError(name)
    return globals()[name.removesuffix("_flow")](Path(os.environ[VARIABLE]))
