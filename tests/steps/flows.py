"""Small flows around one step, and random lives for them. A record is `(key, timestamp, ...)`."""

from flowlet import Flow
from flowlet.connectors.memory import ListSink
from flowlet.core.times import START_OF_TIME
from flowlet.testing import Harness
from tests.process.flows import remains, source


def around(step, *, timed=True, delay=0, **options):
    """`step` makes a stream of the source's. Its `.late` and the dead letters have sinks of those names."""
    flow = Flow("test", **options)
    (stream := step(source(flow, timed=timed, delay=delay))).sink(ListSink(), name="out")
    if hasattr(stream, "late"):
        stream.late.sink(ListSink(), name="late")
    flow.dead_letters.sink(ListSink(), name="dead")
    return flow


def disordered(random, size, keys, disorder):
    return [(random.randrange(keys), n + random.randint(0, disorder), random.randrange(3), n) for n in range(size)]


def with_watermarks(records, delay_ms):
    watermark = START_OF_TIME
    for record in records:
        yield record, watermark
        watermark = max(watermark, record[1] - delay_ms)


async def lived(random, flow_with, records, sinks=("out",)):
    """What reaches the sinks through restarts with another parallelism and batch size, perhaps with state on disk."""
    sizes = [1, 3, 1024]
    async with Harness(flow_with(1), cache_bytes=random.choice([1, 1 << 28]), batch_size=random.choice(sizes)) as h:
        for start in range(0, len(records), piece := len(records) // 3):
            await h.send("in", *records[start : start + piece])
            await h.restart(flow_with(random.randint(1, 3)), batch_size=random.choice(sizes))
        await h.watermark("in", 10**9)
        await h.restart()
        await h.restart()
        assert not remains(h)
        return [h.take(sink) for sink in sinks]


def by_key(records):
    return sorted(records, key=lambda record: record[0])
