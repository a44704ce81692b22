"""Parquet as a half of a Concat, and the example that goes on from Kafka."""

import random
import runpy
import shutil
from collections import Counter
from datetime import datetime
from operator import itemgetter

import msgspec
import polars as pl

from examples.backfill import shop
from flowlet import Checkpoints, EventTime, Flow, Job, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import Concat, IterableSource, ListSink
from flowlet.connectors.parquet import ParquetSource
from tests.helpers import Scripted, crash, read_json_lines, until
from tests.kafka.flows import ON_ONE_BROKER
from tests.parquet.sources import write


class Other(msgspec.Struct):
    at: int


def test_a_concat_says_what_its_halves_give():
    def half(kind):
        return IterableSource([]) if kind == "rows" else ParquetSource("x", type=None if kind == "frames" else kind)

    for first, then, uses_frames, record_type in [
        ("frames", "frames", True, None),
        ("frames", "rows", True, object),
        ("frames", Other, True, Other),
        (Other, Other, False, Other),
        (Other, shop.Order, False, None),
        (Other, "rows", False, None),
    ]:
        for both in (Concat(half(first), half(then)), Concat(half(then), half(first))):
            assert (both.uses_frames, both.chunk_record_type) == (uses_frames, record_type)
    assert Concat(half("frames"), Concat(half(Other), half("rows"))).chunk_record_type is object
    assert Concat(half(Other), Concat(half("frames"), half("rows"))).chunk_record_type is object


async def test_rows_go_on_from_the_watermark_of_the_frames(tmp_path):
    write(tmp_path / "old.parquet", at=[1, 4, 12, 25])
    flow, results, late = Flow("backfill"), ListSink(), ListSink()
    source = Concat(ParquetSource(tmp_path), live := Scripted(splits=[""]))
    tens = flow.source(source, time=EventTime("at", unit="s")).window(windows.Tumbling(10))
    tens.aggregate(agg.Sum("at")).map("value").sink(results)
    tens.late.sink(late)
    async with Job(flow) as job:
        await until(lambda: results.items == [5, 12])
        live.add({"at": 13}, {"at": 27}, {"at": 31})
        live.end()
        await job.wait()
    assert (results.items, late.items) == ([5, 12, 52, 31], [{"at": 13}])


async def test_frames_and_records_come_once_through_crashes(tmp_path):
    write(tmp_path / "old" / "a", at=range(0, 2000, 2))
    write(tmp_path / "old" / "b", at=range(1, 2000, 2))
    write(tmp_path / "new", at=pl.Series(range(2000, 3000), dtype=pl.Int32))
    pl.DataFrame({"at": range(3000, 3200)}).write_ndjson(tmp_path / "live")
    ended = False
    while not ended:
        then = Concat(ParquetSource(tmp_path / "new"), JsonLinesSource(tmp_path / "live", type=Other))
        flow, source = Flow("backfill"), Concat(ParquetSource(tmp_path / "old"), then)
        stream = flow.source(source, time=EventTime("at", unit="s")).filter(pl.col("at") >= 0)
        stream.window(windows.Tumbling(320)).aggregate(agg.Count()).map("value").sink(JsonLinesSink(tmp_path / "n"))
        stream.map("at").sink(JsonLinesSink(tmp_path / "all"))
        async with Job(flow, checkpoints=Checkpoints(tmp_path / "state", interval=0.002), capacity=32) as job:
            before = len(read_json_lines(tmp_path / "all"))
            await until(lambda before=before: len(read_json_lines(tmp_path / "all")) >= min(before + 500, 3000))
            await (job.wait() if (ended := before >= 3000) else crash(job))
    assert sorted(read_json_lines(tmp_path / "all")) == list(range(3200))
    assert read_json_lines(tmp_path / "n") == [320] * 10


@ON_ONE_BROKER
async def test_the_example_counts_each_order_once_across_the_switch(kafka, tmp_path, monkeypatch):
    topic = await kafka.topic(retention_ms=-1)
    output, seam = tmp_path / "revenue.jsonl", int(shop.EXPORTED.timestamp() * 1000)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shop, "random", random.Random(1))
    monkeypatch.setattr(shop, "BROKERS", kafka.address)
    monkeypatch.setattr(shop, "TOPIC", topic)
    orders = [msgspec.structs.asdict(shop.order_at(at)) for at in range(seam - 60_000, seam + 40_000, 50)]
    pl.DataFrame(orders).filter(pl.col("at") < seam).write_parquet(shop.LAKE, partition_by="shop")

    async def send(start, end):
        await kafka.write(
            topic, [each for each in orders if start <= each["at"] - seam < end], timestamp=itemgetter("at")
        )

    def job():
        flow = runpy.run_module("examples.backfill.job")["flow"]
        return Job(flow, checkpoints=Checkpoints("state", interval=0.02))

    def expected(end):
        """The windows that have closed once the orders before `end` are in."""
        counts, sums = Counter(), Counter()
        for order in orders:
            if order["paid"] and (start := order["at"] // 10_000 * 10) * 1000 + 10_000 < seam + end - 1050:
                counts[order["shop"], start] += 1
                sums[order["shop"], start] += order["cents"] * 100 // 119
        return sorted((*key, counts[key], sums[key]) for key in counts)

    def published():
        rows = read_json_lines(output)
        return sorted(
            (r["shop"], datetime.fromisoformat(r["start"]).timestamp(), r["orders"], r["net_cents"]) for r in rows
        )

    assert seam % 10_000, "a window must span the switch"
    await send(-10_000, 0)  # The lake has these too.
    await send(0, 500)
    async with job() as first:
        await until(lambda: first.metrics().steps["orders"].records_out >= 1210)
        await first.checkpoint()
        await crash(first)
    shutil.rmtree(shop.LAKE)
    await send(500, 40_000)
    async with job():
        await until(lambda: output.read_bytes().count(b"\n") >= len(expected(40_000)))
    assert published() == expected(40_000)
