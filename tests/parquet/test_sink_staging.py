"""Copies of a job commit and roll at once, stall, die and have their requests arrive late."""

import asyncio
import random
from contextlib import suppress

import pytest

from flowlet import MarkerError
from flowlet.connectors.parquet.sink_files import Item
from flowlet.connectors.parquet.sink_staging import Staging

TRANSACTIONS = 8


class Died(Exception):
    pass


class Objects:
    name = "memory"

    def __init__(self, chance):
        self.chance, self.objects, self.files, self.late, self.may_die = chance, {}, {}, [], True

    async def request(self, effect):
        await self.pause()
        if self.late and self.chance.random() < 0.05:
            self.late.pop(self.chance.randrange(len(self.late)))()
        if self.may_die and self.chance.random() < 0.02:
            self.late.append(effect)
            raise Died
        result = effect()
        await self.pause()
        return result

    async def pause(self):
        for _ in range(self.chance.choices([0, 3, 100], [30, 10, 1])[0]):
            await asyncio.sleep(0)

    async def sizes(self, folder):
        return await self.request(lambda: {k: len(v) for k, v in self.objects.items() if k.startswith(f"{folder}/")})

    async def get(self, key, size=0):
        return await self.request(lambda: self.objects.get(key))

    async def create(self, key, data):
        return await self.request(lambda: key not in self.objects and self.objects.setdefault(key, data) is data)

    async def delete(self, keys):
        for key in self.chance.sample(keys, len(keys)):
            await self.request(lambda key=key: self.objects.pop(key, None))

    async def write(self, roll, load, items):
        rows = [int(item.data) for item in items]
        assert await self.request(lambda: self.files.setdefault((roll.first, roll.token, load), rows)) == rows


async def run_copy(target, knows):
    """It has the first so many transactions in its outbox, and is fenced if there are more."""
    staging = Staging(target, "w")

    async def schema():
        return b""

    await staging.find_head()
    for n in range(knows):

        def is_published(marker, n=n):
            if int(marker or -1) >= knows:
                raise MarkerError
            return int(marker or -1) >= n

        await staging.append(str(n), [Item(b"%d" % n, 1, ())], is_published)
        if target.chance.random() < 0.4 or n == knows - 1:
            await staging.roll(target.chance.randint(1, 3), schema, target.write)


async def run_until_dead(target, knows):
    with suppress(MarkerError):
        try:
            await run_copy(target, knows)
        except* Died:
            pass


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 5000), marks=pytest.mark.soak)])
async def test_each_row_is_in_one_file(seeds):
    for seed in seeds:
        target = Objects(chance := random.Random(seed))
        for _ in range(2):
            await asyncio.gather(*(run_until_dead(target, chance.randint(1, TRANSACTIONS)) for _ in range(3)))
        target.may_die = False
        await asyncio.gather(run_until_dead(target, chance.randint(1, TRANSACTIONS)), run_copy(target, TRANSACTIONS))
        for effect in target.late:
            effect()
        await run_copy(target, TRANSACTIONS)
        assert [row for _, rows in sorted(target.files.items()) for row in rows] == list(range(TRANSACTIONS)), seed
        assert list(target.objects.values()) == [b""], seed
