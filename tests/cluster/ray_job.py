"""The flow that test_ray.py copies into a job's folder. The file `limit` there says how much input exists so far."""

import asyncio
from pathlib import Path

from flowlet import Chunk, EventTime, Flow, Source, agg, windows
from flowlet.connectors.files import JsonLinesSink

SPLITS, KEYS, WINDOW_MS = 6, 101, 5000


def record(number):
    return {"key": f"key {number * number % KEYS}", "ts": number, "amount": number % 97}


class Numbers(Source):
    divisible = True

    async def open(self, context):
        self.splits = [split for split in map(str, range(SPLITS)) if context.owns(split)]
        for split in self.splits:
            context.add_split(split)

    async def read(self, context):
        positions = {split: context.positions.get(split, int(split)) for split in self.splits}
        while True:
            limit, *last = Path("limit").read_text().split()
            due = {split: range(at, int(limit), SPLITS)[:500] for split, at in positions.items() if at < int(limit)}
            for split, numbers in due.items():
                positions[split] = numbers[-1] + SPLITS
                yield Chunk([record(number) for number in numbers], split=split, position=positions[split])
            if not due:
                if last:
                    return
                await asyncio.sleep(0.02)


def number(count, record):
    count = (count or 0) + 1
    return count, (record["key"], count, record["ts"])


def make(rows: Path):
    flow = Flow("on-ray")
    by_key = flow.source(Numbers(), time=EventTime("ts", unit="ms")).key_by("key")
    sums = by_key.window(windows.Tumbling(WINDOW_MS / 1000)).aggregate(agg.Sum("amount"))
    sums.map(lambda result: (result.key, result.start_ms, result.value)).sink(JsonLinesSink("totals.jsonl"))
    by_key.stateful_map(number).sink(JsonLinesSink(rows))
    return flow


flow = make(Path("rows.jsonl"))
