"""flowlet against plain aiokafka loops on a real broker, and the latency of both guarantees.

KAFKA_PARTS picks among read, copy and latency, and KAFKA_EVENTS sizes the first two.
"""

import asyncio
import os
import tempfile
import time
from contextlib import ExitStack

import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from benchmarks.bids import bids
from benchmarks.harness import in_turns, median, percentile, require_same_answer, show, speed_ratio, verdict
from flowlet import Checkpoints, Flow, Job, Sink
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from tests.kafka.broker import Broker, missing_tools
from tests.kafka.outsider import Outsider, unique

EVENTS = int(os.environ.get("KAFKA_EVENTS", "1000000"))
ALL_PARTS = ["read", "copy", "latency"]
PARTS = os.environ.get("KAFKA_PARTS", ",".join(ALL_PARTS)).split(",")
PARTITIONS = 4
LATENCY_SECONDS = 4
LATENCY_CASES = [("at_least_once", 1.0), ("exactly_once", 0.1), ("exactly_once", 1.0)]


def is_high(bid):
    return bid["price"] > 5000


async def batches(address, topic):
    async with AIOKafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        consumer.assign([TopicPartition(topic, number) for number in range(PARTITIONS)])
        left = EVENTS
        while left:
            for messages in (await consumer.getmany(timeout_ms=1000)).values():
                left -= len(messages)
                yield messages


async def plain_read(address, origin):
    return sum([sum([orjson.loads(m.value)["price"] for m in each]) async for each in batches(address, origin)])


async def plain_copy(address, origin, target):
    async with AIOKafkaProducer(bootstrap_servers=address) as producer:
        async for messages in batches(address, origin):
            for message in messages:
                if is_high(bid := orjson.loads(message.value)):
                    await producer.send(target, orjson.dumps(bid), key=b"%d" % bid["auction"])


class Total(Sink):
    price = 0

    async def write(self, records):
        self.price += sum([bid["price"] for bid in records])


async def run_with_checkpoints(flow):
    with tempfile.TemporaryDirectory() as state:
        await flow.run(checkpoints=Checkpoints(state))


async def flowlet_read(address, origin):
    flow, total = Flow("read"), Total()
    flow.source(KafkaSource(address, origin, bounded=True)).sink(total)
    await run_with_checkpoints(flow)
    return total.price


async def flowlet_copy(address, origin, target):
    flow = Flow(unique("copy"))
    flow.source(KafkaSource(address, origin, bounded=True)).filter(is_high).sink(
        KafkaSink(address, target, key="auction")
    )
    await run_with_checkpoints(flow)


def run(contestant, *args):
    return asyncio.run(contestant(*args))


async def fill(kafka):
    topic, events = await kafka.topic(PARTITIONS), [orjson.dumps(bid) for bid in bids(EVENTS)]
    for number in range(PARTITIONS):
        producer = kafka.producer(**{"queue.buffering.max.messages": EVENTS, "enable.idempotence": True})
        await kafka.write(topic, events[number::PARTITIONS], number, producer=producer)
    return topic


async def contents(kafka, topic):
    return sorted((message.partition(), message.value()) for message in await kafka.messages(topic))


def row(name, measured, target):
    ours, theirs = measured["flowlet"], measured["plain"]
    ratio, by_wall = speed_ratio(ours, theirs), speed_ratio(ours, theirs, "wall_seconds")
    speeds = (f"{EVENTS / median(each, 'cpu_seconds') / 1000:.0f}" for each in (theirs, ours))
    return name, *speeds, f"{ratio:.2f}", f"{by_wall:.2f}", f"{target}: {verdict(min(ratio, by_wall) >= target)}"


def read(kafka, origin):
    address = kafka.address
    reads = in_turns({"plain": (run, plain_read, address, origin), "flowlet": (run, flowlet_read, address, origin)})
    require_same_answer("read", reads)
    return row("read and decode", reads, 0.8)


def copy(kafka, origin):
    address, theirs, ours = kafka.address, run(kafka.topic, PARTITIONS), run(kafka.topic, PARTITIONS)
    copies = in_turns(
        {"plain": (run, plain_copy, address, origin, theirs), "flowlet": (run, flowlet_copy, address, origin, ours)}
    )
    expected = run(contents, kafka, theirs)
    if not expected or run(contents, kafka, ours) != expected:
        raise SystemExit("filter: flowlet's messages differ from the plain loop's")
    return row("filter, Kafka to Kafka, exactly once", copies, 1.5)


def throughput(kafka, workloads):
    origin = run(fill, kafka)
    show(
        f"{EVENTS:,} bids in Kafka; speeds in thousands of events per CPU second of the client",
        ("workload", "plain aiokafka", "flowlet", "ratio", "by wall clock", "target"),
        [workload(kafka, origin) for workload in workloads],
    )


async def latency(kafka, guarantee, interval):
    origin, target, flow = await kafka.topic(), await kafka.topic(), Flow(unique("latency"))
    flow.source(KafkaSource(kafka.address, origin)).sink(KafkaSink(kafka.address, target, guarantee=guarantee))
    count, delays = 200 * LATENCY_SECONDS, []

    async def send():
        async with AIOKafkaProducer(bootstrap_servers=kafka.address) as producer:
            for _ in range(count):
                await producer.send(origin, orjson.dumps(time.perf_counter()))
                await asyncio.sleep(LATENCY_SECONDS / count)

    options = {"bootstrap_servers": kafka.address, "isolation_level": "read_committed", "auto_offset_reset": "earliest"}
    with tempfile.TemporaryDirectory() as state:
        job = Job(flow, checkpoints=Checkpoints(state, interval=interval))
        async with job, AIOKafkaConsumer(target, **options) as consumer, asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            while len(delays) < count:
                sent_at = orjson.loads((await consumer.getone()).value)
                delays.append(1000 * (time.perf_counter() - sent_at))
    return guarantee, interval, f"{percentile(delays, 0.5):.1f}", f"{percentile(delays, 0.99):.1f}"


def main():
    if unknown := set(PARTS) - set(ALL_PARTS):
        raise SystemExit(f"KAFKA_PARTS has no {', '.join(sorted(unknown))}: choose from {', '.join(ALL_PARTS)}")
    address = os.environ.get("FLOWLET_TEST_KAFKA")
    if not address and (missing := missing_tools()):
        print(f"Skipped. {missing}")
        return
    with ExitStack() as stack:
        if not address:
            address = stack.enter_context(Broker(stack.enter_context(tempfile.TemporaryDirectory()))).address
        kafka = Outsider(address)
        kafka.await_coordinators()
        if workloads := [workload for workload in (read, copy) if workload.__name__ in PARTS]:
            throughput(kafka, workloads)
        if "latency" in PARTS:
            show(
                "From a producer's send to a read_committed consumer, at about 200 messages a second",
                ("guarantee", "checkpoint interval, s", "median, ms", "99th percentile, ms"),
                [run(latency, kafka, *case) for case in LATENCY_CASES],
            )
