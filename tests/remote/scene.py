"""The lives of one job's workers, and what their output must be."""

import asyncio
import json
import os
import shutil
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from itertools import accumulate, groupby
from operator import itemgetter

from tests.checkpoints.killing import worker
from tests.helpers import until

from .worker import TABLE, first_row, next_row

# It only keeps a broken test from hanging.
TIMEOUT = 120
_PARTITIONS = 3


class Life:
    def __init__(self, process, directory):
        self.process = process
        self._file = directory.with_suffix(".said")
        self._file.touch()

    def said(self, word):
        """What followed the word in each whole line."""
        lines = self._file.read_text().split("\n")[:-1]
        return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]

    async def lives_until(self, condition):
        await until(lambda: self.process.poll() is not None or condition(), TIMEOUT)
        assert self.process.poll() is None, self.said("failed")

    async def confirms_more(self):
        """More than can have been durable already."""
        begun = set(self.said("begun"))
        await self.lives_until(lambda: not begun.issuperset(self.said("confirmed")))

    async def freezes(self):
        await self.lives_until(lambda: os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG))

    async def ends(self):
        await until(lambda: self.process.poll() is not None, TIMEOUT)
        return self.process.returncode


class Scene:
    def __init__(self, folder, remote, postgres, kafka, topics):
        self.remote = remote
        self.lives = []
        self._folder, self._postgres, self._kafka, self._topics = folder, postgres, kafka, topics
        self._fed = []
        self._enough = False

    @contextmanager
    def life(self, **settings):
        """On an empty directory. After the block the worker is dead, and its directory is gone."""
        directory = self._folder / f"life-{len(self.lives)}"
        kafka = self._kafka and [self._kafka.address, *self._topics]
        settings |= {"remote": self.remote, "dsn": self._postgres.address, "kafka": kafka}
        with worker("tests.remote.worker", directory, json.dumps(settings)) as process:
            self.lives.append(life := Life(process, directory))
            yield life
        shutil.rmtree(directory)

    async def feed(self):
        producer = self._kafka.producer(**{"enable.idempotence": True})
        while not self._enough:
            for partition in range(_PARTITIONS):
                self._fed.append(f"topic.{len(self._fed)}")
                producer.produce(self._topics[0], json.dumps(self._fed[-1]), partition=partition)
            await asyncio.sleep(0.02)
        assert await asyncio.to_thread(producer.flush, TIMEOUT) == 0

    async def publishes_more(self, life):
        """Until a send that begins from now on has reached each target."""
        await life.confirms_more()
        await life.confirms_more()
        name = life.said("confirmed")[-1]
        async with asyncio.timeout(TIMEOUT):
            while not await self._postgres.rows(f"SELECT 1 FROM t WHERE id = '{name}'"):
                await life.confirms_more()
        if self._kafka:
            [(rows,)] = await self._postgres.rows("SELECT count(*) FROM t")
            await self._kafka.messages(self._topics[1], rows, settled=False)

    async def finish(self, life):
        """Stops the last worker once it has read all, and checks the output of all lives."""
        self._enough = True
        await life.confirms_more()
        async with asyncio.timeout(TIMEOUT):
            while await self._postgres.rows("SELECT count(*) FROM t WHERE id LIKE 'topic.%'") < [(len(self._fed),)]:
                await life.confirms_more()
        life.process.terminate()
        assert await life.ends() == 0, life.said("failed")

        stored = await self._postgres.rows("SELECT * FROM t ORDER BY key, place")
        rows = [dict(zip(("key", "place", "id", "digest"), row)) for row in stored]
        names = Counter(row["id"] for row in rows)
        assert [name for name, times in names.items() if times > 1] == []
        assert {*self._fed, *self.said("confirmed")} - names.keys() == set()
        assert names.keys() - {*self._fed, *self.said("begun")} == set()
        for _, group in groupby(rows, itemgetter("key")):
            of_key = list(group)
            assert of_key == list(accumulate((first_row(row["id"]) for row in of_key), next_row))
        if self._kafka:
            # The sort is stable, so each key's messages must be in order too.
            assert sorted(await self._kafka.values(self._topics[1], len(rows)), key=itemgetter("key")) == rows
        print(f"{len(rows)} rows, {len(self._fed)} from Kafka, {len(self.said('confirmed'))} confirmed sends")

    def said(self, word):
        return [each for life in self.lives for each in life.said(word)]


@asynccontextmanager
async def set_up(folder, remote, postgres, kafka=None):
    """With `kafka`, the job also reads a topic that is fed all the time, and writes another."""
    await postgres.run(TABLE)
    topics = kafka and [await kafka.topic(_PARTITIONS), await kafka.topic(_PARTITIONS)]
    scene = Scene(folder, remote, postgres, kafka, topics)
    feeding = asyncio.create_task(scene.feed() if kafka else asyncio.sleep(0))
    try:
        yield scene
        await feeding
    finally:
        feeding.cancel()
