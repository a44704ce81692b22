"""Flows that grow along one dimension each. Every one gives its stream, and the count and sum of what must come out."""

from dataclasses import dataclass
from typing import Any

from flowlet import Chunk, EventTime, Source, agg, windows
from flowlet.connectors.memory import IterableSource

NEVER_CLOSES = 10**8
LARGE_RECORDS, SKEWED_KEYS, ONE_IN = 600, 30_000, 100


@dataclass
class Built:
    stream: Any
    count: int
    total: int
    # What the rule for memory needs to know: one record, the hot values together, and the open window intervals.
    record_bytes: int = 200
    hot_bytes: int = 0
    intervals: int = 0
    stuck_sink: bool = False


def seconds(flow, times):
    return flow.source(IterableSource(times), time=EventTime(int, unit="s", delay=NEVER_CLOSES))


def values(windowed, aggregator):
    return windowed.aggregate(aggregator).map(lambda result: result.value)


def keys(flow, size):
    def count(seen, key):
        return (seen or 0) + 1, (seen or 0) + 1

    twice = (number % size for number in range(2 * size))
    return Built(flow.source(IterableSource(twice)).key_by(str).stateful_map(count), 2 * size, 3 * size)


class ManySplits(Source):
    def __init__(self, count):
        self.count = count

    async def open(self, context):
        for split in range(self.count):
            context.add_split(str(split))

    async def read(self, context):
        for turn in range(3):
            for split in range(self.count):
                yield Chunk([turn * self.count + split], turn, split=str(split))


def splits(flow, size):
    stream = flow.source(ManySplits(size), time=EventTime(int, unit="s"))
    return Built(values(stream.window(windows.Tumbling(size)), agg.Count()), 3, 3 * size)


def open_windows(flow, size):
    stream = values(seconds(flow, range(size)).window(windows.Tumbling(1)), agg.Count())
    return Built(stream, size, size, intervals=size)


def sessions_of_a_key(flow, size):
    """Newest first."""
    stream = values(seconds(flow, range(10 * size, 0, -10)).window(windows.Session(1)), agg.Count())
    return Built(stream, size, size, hot_bytes=200 * size, intervals=size)


def entries_of_a_map(flow, size):
    class DropsTheOldest:
        def on_record(self, record, ctx):
            seen = ctx.map("seen")
            seen[record] = True
            if len(seen) > size:
                del seen[oldest := next(iter(seen))]
                ctx.emit(oldest)

    stream = flow.source(IterableSource(range(2 * size))).key_by(lambda _: 0).process(DropsTheOldest())
    return Built(stream, size, sum(range(size)))


def records_of_a_count_window(flow, size):
    """It moves on by one record."""
    keyed = flow.source(IterableSource(range(2 * size))).key_by(lambda _: 0)
    total = sum(min(number, size) for number in range(1, 2 * size + 1))
    return Built(values(keyed.window(windows.Count(size, 1)), agg.Count()), 2 * size, total, hot_bytes=200 * size)


def records_of_one_keys_window(flow, size):
    stream = values(seconds(flow, range(size)).window(windows.Tumbling(NEVER_CLOSES)), agg.Collect())
    return Built(stream.map(len), 1, size, hot_bytes=150 * size)


def bytes_of_a_record(flow, size):
    """The sink is stuck until the queues are full and have been checkpointed."""
    records = ({"id": number, "body": b"x" * size} for number in range(LARGE_RECORDS))
    stream = flow.source(IterableSource(records))
    return Built(stream, LARGE_RECORDS, LARGE_RECORDS * size, record_bytes=size, stuck_sink=True)


def bytes_of_one_value_in_a_hundred(flow, size):
    def remember(state, key):
        value = b"x" * (size if key % ONE_IN == ONE_IN // 2 else 10)
        return value, len(value)

    large = SKEWED_KEYS // ONE_IN
    stream = flow.source(IterableSource(range(SKEWED_KEYS))).key_by(str).stateful_map(remember)
    return Built(stream, SKEWED_KEYS, large * size + (SKEWED_KEYS - large) * 10)


# Each with its smaller size, and a cache that is on the same side of the state at both sizes. State that leaves
# memory costs several times as much, and a job that ends within a tenth of a second has moved none.
DIMENSIONS = [
    (keys, 200_000, 1_000_000_000),
    (keys, 60_000, 1_000_000),
    (splits, 3000, 10_000_000),
    (open_windows, 8000, 256_000_000),
    (open_windows, 8000, 100_000),
    (sessions_of_a_key, 5000, 64_000_000),
    (entries_of_a_map, 6000, 64_000_000),
    (records_of_a_count_window, 10_000, 64_000_000),
    (records_of_one_keys_window, 150_000, 2_000_000),
    (bytes_of_a_record, 100_000, 10_000_000),
    (bytes_of_one_value_in_a_hundred, 100_000, 10_000_000),
]
