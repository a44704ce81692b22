"""Exactly once, as another client sees it, through SIGKILLs of the worker and of the broker."""

import asyncio
import random
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import orjson
import pytest

from tests.helpers import until
from tests.kafka.flows import ON_ONE_BROKER
from tests.kafka.outsider import TIMEOUT
from tests.kafka.worker import WINDOW_MS

pytestmark = ON_ONE_BROKER

PARTITIONS = 3
KILL_POINTS = [
    "between checkpoint and publish",
    "in an open transaction",
    "while Kafka commits",
    "between publish and its confirmation",
    "during recovery",
    "at any time",
]


class Feeder:
    """Keeps windows closing for as long as the test runs, and knows what they must hold."""

    def __init__(self, kafka, topic, chance):
        self.totals = Counter()
        self._producer = kafka.producer(**{"enable.idempotence": True, "message.timeout.ms": 0})
        self._topic, self._chance, self._now_ms = topic, chance, 0

    async def run(self):
        while True:
            for _ in range(20):
                self._now_ms += 1
                key, amount = f"key-{self._chance.randrange(12)}", self._chance.randrange(1000)
                self.totals[key, self._now_ms // WINDOW_MS * WINDOW_MS] += amount
                self._send(self._now_ms % PARTITIONS, key, amount)
            await asyncio.sleep(0.01)

    async def close_all_windows(self):
        self._now_ms += WINDOW_MS
        for partition in range(PARTITIONS):
            self._send(partition, "never emitted", 0)
        assert await asyncio.to_thread(self._producer.flush, TIMEOUT) == 0

    def _send(self, partition, key, amount):
        value = orjson.dumps({"key": key, "ts": self._now_ms, "amount": amount})
        self._producer.produce(self._topic, value, partition=partition)
        self._producer.poll(0)


@asynccontextmanager
async def worker(*arguments):
    command = [sys.executable, "-m", "tests.kafka.worker", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.mark.parametrize(
    ("rounds", "broker_kills"),
    [pytest.param(5, 1, marks=pytest.mark.timeout(900)), pytest.param(50, 5, marks=pytest.mark.soak)],
)
async def test_each_result_is_seen_once_whatever_is_killed(broker, kafka, tmp_path, rounds, broker_kills):
    chance = random.Random(rounds)
    origin, target = await kafka.topic(PARTITIONS), await kafka.topic(PARTITIONS)
    scene, holding = (kafka.address, origin, target, tmp_path), tmp_path / "holding"
    feeder = Feeder(kafka, origin, random.Random(rounds))
    feeding = asyncio.create_task(feeder.run())
    points = KILL_POINTS * rounds + ["the broker"] * broker_kills
    chance.shuffle(points)

    for seed, point in enumerate(points):
        if point != "the broker":
            async with worker(*scene, point, seed) as process:
                assert await process.wait() == -signal.SIGKILL, point
            continue
        async with worker(*scene, "hold a transaction", seed) as process:
            await until(holding.exists, TIMEOUT)
            broker.kill()
            holding.unlink()
            await asyncio.to_thread(broker.start)
            # The same worker must get as far as the windows that were open when the broker came back.
            await kafka.messages(target, at_least=len(feeder.totals), settled=False)
            assert process.returncode is None

    async with worker(*scene, "hold a transaction", "last"):
        await until(holding.exists, TIMEOUT)
        holding.unlink()
        feeding.cancel()
        await feeder.close_all_windows()
        await kafka.messages(target, at_least=len(feeder.totals), settled=False)
        results = await kafka.values(target)
    assert sorted(results) == sorted([key, start, total] for (key, start), total in feeder.totals.items())
    for key in {key for key, _ in feeder.totals}:
        starts = [start for each, start, _ in results if each == key]
        assert starts == sorted(starts)
