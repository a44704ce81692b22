"""Exact output, and no confirmed send lost, through SIGKILLs that each take the worker's disk with them."""

import asyncio
import random
import signal
from itertools import cycle, islice

import pytest

from tests.sql.targets import ON_ONE_SERVER

from .minio import BUCKET, Minio, find_minio, login
from .scene import set_up
from .worker import AT_THE_START, AT_WORK, IN_KAFKA

pytestmark = ON_ONE_SERVER


async def kill_amid(scene, point):
    with scene.life(point=point) as life:
        assert await life.ends() == -signal.SIGKILL, life.said("failed")
        assert life.said("amid") == [point]


async def kill_the_store(scene, store, with_the_worker):
    """A worker that outlives the store must go on by itself, and is killed then."""
    with scene.life() as life:
        await life.confirms_more()
        store.kill()
        if with_the_worker:
            life.process.kill()
        await asyncio.to_thread(store.start)
        if not with_the_worker:
            await life.confirms_more()


async def test_a_few_kills_with_the_disk_lost(s3, postgres, tmp_path):
    async with set_up(tmp_path, s3, postgres) as scene:
        for point in ("collection", "download", "upload", "base"):
            await kill_amid(scene, point)
        assert scene.said("confirmed")
        with scene.life() as life:
            await scene.finish(life)


@pytest.mark.soak
@pytest.mark.usefixtures("minio")  # It skips where there is none.
async def test_200_kills_with_the_disk_lost(postgres, kafka, tmp_path, monkeypatch):
    points = list(islice(cycle(AT_THE_START + AT_WORK + IN_KAFKA), 200))
    random.Random(200).shuffle(points)
    with Minio(find_minio(), tmp_path / "minio") as store:
        for name, value in login(store.port).items():
            monkeypatch.setenv(name, value)
        async with set_up(tmp_path, f"s3://{BUCKET}/job", postgres, kafka) as scene:
            for number, point in enumerate(points):
                if number % 25 == 0:
                    await kill_the_store(scene, store, with_the_worker=number % 50)
                await kill_amid(scene, point)
            sends = [(len(life.said("begun")), len(life.said("confirmed"))) for life in scene.lives]
            amid_sends = sum(0 < confirmed < begun for begun, confirmed in sends)
            print(f"{len(sends)} kills, {amid_sends} with both confirmed and waiting sends")
            assert amid_sends >= len(points) / 3
            with scene.life() as life:
                await scene.finish(life)
