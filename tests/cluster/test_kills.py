"""Exact output from Kafka to Kafka and to a file, through SIGKILLs of workers and supervisors, and rescaling."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.killed import IN_A_RESCALE
from tests.helpers import read_json_lines, until
from tests.kafka.flows import ON_ONE_BROKER
from tests.kafka.test_kills import PARTITIONS, Feeder

pytestmark = ON_ONE_BROKER

COUNTS = (1, 2, 3, 5)
PATIENCE = 120


def runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Scene:
    def __init__(self, kafka, topics, folder):
        self.state, self.output, self.log = folder / "state", folder / "rows.jsonl", folder / "log"
        self.kills = Counter()
        self._names = "\n".join([kafka.address, *topics, str(self.output)])

    @contextmanager
    def life(self, workers, point=""):
        command = [sys.executable, "-m", "flowlet", "run", "tests.cluster.killed", "--workers", str(workers)]
        command += ["--state", self.state, "--interval", "0.05", "--restarts", "1000", "--restart-backoff", "0.001"]
        environment = os.environ | {"KILLED_SCENE": self._names, "KILLED_AT": point}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stderr=log)
        try:
            yield
        finally:
            self.process.kill()
            self.process.wait()

    def workers(self):
        """Those of the present life that hold a store."""
        holders = set()
        for path in self.state.glob("workers/*/*/pid"):
            with suppress(OSError, ValueError):
                holders.add(int(path.read_text()))
        return [each for each in psutil.Process(self.process.pid).children() if each.pid in holders and runs(each)]

    async def until(self, condition):
        await until(lambda: self.process.poll() is not None or condition(), PATIENCE)
        assert self.process.poll() is None, self.log.read_text()[-3000:]

    async def writes_more(self, workers):
        """Twice, since the first may be what it has recovered."""
        for _ in range(2):
            size = self._size()
            await self.until(lambda: self._size() > size and len(self.workers()) == (workers if workers > 1 else 0))  # noqa: B023

    async def kill_workers(self, count, chance):
        workers = self.workers()
        victims = chance.sample(workers, count)
        for victim in victims:
            victim.kill()
            await asyncio.sleep(0.02 * chance.random())
        self.kills["workers"] += count
        await self.until(lambda: not any(map(runs, victims)))
        await self.writes_more(len(workers))
        assert all(runs(each) for each in workers if each not in victims), "a worker that was not killed has ended"

    async def kill_supervisor(self):
        children = psutil.Process(self.process.pid).children()
        self.process.kill()
        self.kills["supervisors"] += 1
        await until(lambda: not any(map(runs, children)), PATIENCE)

    async def ends(self):
        await until(lambda: self.process.poll() is not None, PATIENCE)
        return self.process.returncode

    def _size(self):
        return self.output.stat().st_size if self.output.exists() else 0


def check_numbered(rows, fed):
    """Every record once, and each key's numbers from 1 on, in order."""
    times = Counter(time for key, _, time in rows if key != "never emitted")
    assert times == Counter(range(1, fed + 1))
    numbers = defaultdict(list)
    for key, number, _ in rows:
        numbers[key].append(number)
    assert all(each == list(range(1, len(each) + 1)) for each in numbers.values())


@pytest.mark.parametrize(
    ("kills", "counts"),
    [pytest.param(3, (2, 3), marks=pytest.mark.timeout(300)), pytest.param(300, COUNTS, marks=pytest.mark.soak)],
)
async def test_output_is_exact_through_kills_and_rescaling(kafka, tmp_path, kills, counts):
    chance, topics = random.Random(kills), [await kafka.topic(PARTITIONS) for _ in range(3)]
    scene, feeder = Scene(kafka, topics, tmp_path), Feeder(kafka, topics[0], random.Random(kills), pause=0.05)
    feeding, workers, rescalings = asyncio.create_task(feeder.run()), counts[0], Counter()
    while scene.kills.total() < kills:
        with scene.life(workers):
            await scene.writes_more(workers)
            for _ in range(2 if workers > 1 else 0):
                await scene.kill_workers(chance.choice([1, 1, chance.randint(1, workers)]), chance)
            if chance.random() < 0.8:
                await scene.kill_supervisor()
            else:
                scene.process.terminate()
                assert await scene.ends() == 0, scene.log.read_text()[-3000:]
        before, workers = workers, chance.choice([count for count in counts if count != workers])
        rescalings[before, workers] += 1
        if kills > 10 and chance.random() < 0.5:
            with scene.life(workers, point := chance.choice(list(IN_A_RESCALE))):
                assert await scene.ends() == -signal.SIGKILL, scene.log.read_text()[-3000:]
            scene.kills[point] += 1
            workers = chance.choice(counts)
    feeding.cancel()
    fed = feeder.now_ms
    with scene.life(workers):
        await feeder.close_all_windows()
        await kafka.messages(topics[1], at_least=len(feeder.totals), settled=False)
        await kafka.messages(topics[2], at_least=fed + PARTITIONS, settled=False)
        scene.process.terminate()
        assert await scene.ends() == 0, scene.log.read_text()[-3000:]
    totals = await kafka.values(topics[1])
    assert sorted(totals) == sorted([key, start, total] for (key, start), total in feeder.totals.items())
    check_numbered(await kafka.values(topics[2]), fed)
    check_numbered(read_json_lines(scene.output), fed)
    print(f"kills: {dict(scene.kills)}; rescalings: {dict(rescalings)}; {fed} records, {len(totals)} windows")
