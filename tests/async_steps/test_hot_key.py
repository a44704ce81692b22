import asyncio
from collections import defaultdict
from itertools import islice

import pytest

from examples.hot_key import HOT_USER, SlowStore, build, updates
from flowlet import CheckpointError
from tests.checkpoints.parts import finish, job_in
from tests.helpers import crash, until


class Watched(SlowStore):
    def __init__(self):
        super().__init__()
        self.writing, self.overlaps, self.most_at_once = [], [], 0
        self.written = defaultdict(list)

    async def write(self, update):
        if update.user in self.writing:
            self.overlaps.append(update)
        self.writing.append(update.user)
        self.most_at_once = max(self.most_at_once, len(self.writing))
        try:
            await super().write(update)
        finally:
            self.writing.remove(update.user)
        self.written[update.user].append(update.version)


async def test_no_two_writes_for_one_user_overlap_and_none_is_lost_in_a_crash(tmp_path):
    records, store, expected = list(islice(updates(), 600)), Watched(), defaultdict(list)
    for user, version in records:
        expected[user].append(version)
    async with job_in(tmp_path, build(records, store)) as job:
        await until(lambda: store.written[HOT_USER])
        await job.checkpoint()
        await crash(job)
    await finish(job_in(tmp_path, build(records, store)))

    assert len(expected[HOT_USER]) == len(records) / 2
    assert (store.overlaps, store.most_at_once > 1) == ([], True)
    assert {user: list(dict.fromkeys(versions)) for user, versions in store.written.items()} == expected
    assert store.versions == {user: versions[-1] for user, versions in expected.items()}


async def test_only_an_aligned_checkpoint_waits_for_the_hot_users_writes(tmp_path):
    class Stuck(SlowStore):
        async def write(self, update):
            await (asyncio.Event().wait() if update.user == HOT_USER else super().write(update))

    async def checkpoint(**options):
        async with job_in(tmp_path / options["mode"], build(updates(), Stuck()), capacity=1000, **options) as job:
            try:
                await until(lambda: job.metrics().steps["updates"].records_out > 1000)
                return await job.checkpoint()
            finally:
                await crash(job)

    assert (await checkpoint(mode="unaligned")).in_flight_records > 500
    with pytest.raises(CheckpointError, match="no barrier had reached"):
        await checkpoint(mode="aligned", timeout=0.2)
