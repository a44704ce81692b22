"""Exactly once, as another client sees it, through SIGKILLs of the worker and of the broker."""

import asyncio
import os
import random
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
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

    def __init__(self, kafka, topic, chance, pause=0.01):
        self.totals, self._pause = Counter(), pause
        self._producer = kafka.producer(**{"enable.idempotence": True, "message.timeout.ms": 0})
        self._topic, self._chance, self.now_ms = topic, chance, 0

    async def run(self):
        while True:
            for _ in range(20):
                self.now_ms += 1
                key, amount = f"key-{self._chance.randrange(12)}", self._chance.randrange(1000)
                self.totals[key, self.now_ms // WINDOW_MS * WINDOW_MS] += amount
                self._send(self.now_ms % PARTITIONS, key, amount)
            await asyncio.sleep(self._pause)

    async def close_all_windows(self):
        self.now_ms += WINDOW_MS
        for partition in range(PARTITIONS):
            self._send(partition, "never emitted", 0)
        assert await asyncio.to_thread(self._producer.flush, TIMEOUT) == 0

    def _send(self, partition, key, amount):
        value = orjson.dumps({"key": key, "ts": self.now_ms, "amount": amount})
        self._producer.produce(self._topic, value, partition=partition)
        self._producer.poll(0)


@asynccontextmanager
async def worker_in_a_transaction(scene, seed, points):
    """It has been killed at each of the points, and commits once the file `holding` is removed."""
    command = [sys.executable, "-m", "tests.kafka.worker", *map(str, scene), str(seed), *points]
    process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2], process_group=0)
    try:
        await until(lambda: (scene[-1] / "holding").exists() or process.returncode is not None, None)
        assert process.returncode is None
        yield
        assert process.returncode is None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


@pytest.mark.parametrize(
    ("rounds", "broker_kills"),
    [pytest.param(2, 1, marks=pytest.mark.timeout(300)), pytest.param(10, 5, marks=pytest.mark.soak)],
)
async def test_each_result_is_seen_once_whatever_is_killed(broker, kafka, tmp_path, rounds, broker_kills):
    """Before and after each kill of the broker, the worker is killed `rounds` times at each point."""
    chance = random.Random(rounds)
    origin, target = await kafka.topic(PARTITIONS), await kafka.topic(PARTITIONS)
    scene, holding = (kafka.address, origin, target, tmp_path), tmp_path / "holding"
    feeder = Feeder(kafka, origin, random.Random(rounds))
    feeding = asyncio.create_task(feeder.run())
    points = KILL_POINTS * rounds

    for seed in range(broker_kills):
        async with worker_in_a_transaction(scene, seed, chance.sample(points, len(points))):
            broker.kill()
            holding.unlink()
            await asyncio.to_thread(broker.start)
            # The same worker must get as far as the windows that were open when the broker came back.
            await kafka.messages(target, at_least=len(feeder.totals), settled=False)

    async with worker_in_a_transaction(scene, "last", chance.sample(points, len(points))):
        feeding.cancel()
        holding.unlink()
        await feeder.close_all_windows()
        await kafka.messages(target, at_least=len(feeder.totals), settled=False)
        results = await kafka.values(target)
    assert sorted((tmp_path / "kills").read_text().splitlines()) == sorted(points * (broker_kills + 1))
    assert sorted(results) == sorted([key, start, total] for (key, start), total in feeder.totals.items())
    for key in {key for key, _ in feeder.totals}:
        starts = [start for each, start, _ in results if each == key]
        assert starts == sorted(starts)
