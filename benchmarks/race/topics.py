"""The bids in Kafka, on a real broker, which starts when it is first needed."""

import asyncio
import tempfile
from functools import cached_property

import orjson
from confluent_kafka import KafkaException

from benchmarks.bids import START_MS, bids_file
from tests.kafka.broker import Broker, missing_tools
from tests.kafka.outsider import Outsider

KEYS = {"etl": "auction", "keyed": "bidder", "tumbling": "auction", "sliding": "auction", "session": "bidder"}
WINDOWED = ("tumbling", "sliding", "session")


class Topics:
    def __init__(self, stack):
        self._stack = stack
        self._filled = {}

    @cached_property
    def _kafka(self):
        if missing := missing_tools():
            raise SystemExit(f"{missing}, or leave quix out of CONTESTANTS")
        broker = self._stack.enter_context(Broker(self._stack.enter_context(tempfile.TemporaryDirectory())))
        kafka = Outsider(broker.address)
        kafka.await_coordinators()
        return kafka

    def of(self, job, count, close_windows=False):
        """Quix closes a key's last window only at its next bid, so `close_windows` gives each key a far later one."""
        wanted = KEYS[job], count, close_windows and job in WINDOWED
        if wanted not in self._filled:
            self._filled[wanted] = asyncio.run(self._fill(*wanted))
        return self._filled[wanted]

    def of_files(self, *paths):
        """With a partition for each."""
        if paths not in self._filled:
            partitions = [[(None, line) for line in path.read_bytes().splitlines()] for path in paths]
            self._filled[paths] = asyncio.run(self._produce(partitions))
        return self._filled[paths]

    async def _fill(self, key, count, close_windows):
        messages = [(b"%d" % orjson.loads(line)[key], line) for line in bids_file(count).read_bytes().splitlines()]
        if close_windows:
            last = orjson.dumps({"price": 0, "ts": START_MS + 86_400_000})
            messages += [(each, last) for each in dict(messages)]
        return await self._produce([messages])

    async def _produce(self, partitions):
        topic, count = await self._kafka.topic(len(partitions)), sum(map(len, partitions))
        producer = self._kafka.producer(**{"queue.buffering.max.messages": count, "enable.idempotence": True})
        for partition, messages in enumerate(partitions):
            for message_key, value in messages:
                producer.produce(topic, value, message_key, partition)
        producer.flush()
        if await self._kafka.end(topic) != count:
            raise KafkaException(f"{topic} lacks some of its {count:,} messages")
        return {"broker": self._kafka.address, "name": topic, "messages": count}
