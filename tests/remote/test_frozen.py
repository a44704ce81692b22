"""An owner that is frozen, replaced and woken publishes nothing twice and confirms nothing."""

import asyncio
import random
import signal

import pytest

from flowlet import FencedError
from flowlet.remote.bucket import Bucket
from flowlet.remote.layout import Listing, entry_key
from flowlet.remote.opening import open_bucket
from flowlet.store.base import RemoteFailure
from tests.sql.targets import ON_ONE_SERVER

from .parts import Service, objects
from .scene import set_up
from .worker import AT_WORK, IN_KAFKA

pytestmark = ON_ONE_SERVER


def is_collected_around_the_last_claim(remote):
    log = Listing.of(objects(remote))
    return min(log.segments) > max(log.claims) + 1


async def freeze_replace_and_wake(scene, point, *, restarts, collected=True, last=False):
    with scene.life(point=point, strike=signal.SIGSTOP, restarts=restarts) as old:
        await old.freezes()
        assert old.said("amid") == [point]
        begun_before = set(old.said("begun"))
        with scene.life() as new:
            await new.confirms_more()
            while collected and not is_collected_around_the_last_claim(scene.remote):
                await new.confirms_more()
            if collected:  # Or else the two race for the targets.
                await scene.publishes_more(new)
            old.process.send_signal(signal.SIGCONT)
            assert await old.ends() == 1
            assert old.said("failed")[0].startswith("FencedError"), point
            # What was durable before the freeze may still be confirmed. `finish` looks for it in the output.
            assert begun_before.issuperset(old.said("confirmed"))
            await (scene.finish(new) if last else scene.publishes_more(new))


@pytest.mark.soak
async def test_a_woken_owner_is_fenced_after_a_collection(s3, postgres, tmp_path):
    async with set_up(tmp_path, s3, postgres) as scene:
        await freeze_replace_and_wake(scene, "collection", restarts=True, last=True)


@pytest.mark.parametrize("method", ["get", "create"], ids=["download", "first upload"])
async def test_a_start_whose_request_timed_out_in_a_freeze_is_fenced(s3, tmp_path, monkeypatch, method):
    async with Service(tmp_path / "first", s3) as first:
        await first.send((1, "one"))
    log, request = Listing.of(objects(s3)), getattr(Bucket, method)
    # A survey reads only the last segment, so the first is read by the download.
    awaited = entry_key(min(log.segments) if method == "get" else log.last + 2)

    async def freeze(bucket, key, *arguments):
        result = await request(bucket, key, *arguments)
        if key == awaited:
            monkeypatch.setattr(Bucket, method, request)
            async with Service(tmp_path / "new", s3, first.target):
                raise RemoteFailure("it does not answer")
        return result

    monkeypatch.setattr(Bucket, method, freeze)
    with pytest.raises(FencedError):
        async with Service(tmp_path / "old", s3, first.target):
            pass


@pytest.mark.soak
async def test_a_woken_owner_is_fenced_wherever_it_froze(s3, postgres, kafka, tmp_path):
    points = ["download", "first upload", *AT_WORK, *IN_KAFKA]
    rounds = [(point, again, late) for point in points for again in (False, True) for late in (False, True)]
    random.Random(0).shuffle(rounds)
    async with set_up(tmp_path, s3, postgres, kafka) as scene:
        await freeze_replace_and_wake(scene, "any time", restarts=False)  # There is nothing to download yet.
        for point, restarts, collected in rounds:
            await freeze_replace_and_wake(scene, point, restarts=restarts, collected=collected)
        with scene.life() as life:
            await scene.finish(life)


@pytest.mark.soak
async def test_an_owner_that_froze_with_the_marker_locked_is_replaced_through_pgbouncer(s3, pooled, tmp_path):
    async with set_up(tmp_path, s3, pooled) as scene:
        for number in range(1, 9):
            await freeze_replace_and_wake(scene, "PostgreSQL's transaction", restarts=True, last=number == 8)


@pytest.mark.soak
async def test_a_start_takes_over_from_an_owner_that_writes_segments_back_to_back(s3, postgres, tmp_path):
    async with set_up(tmp_path, s3, postgres) as scene:
        with scene.life(senders=200) as old:
            await old.confirms_more()
            with scene.life(senders=200) as new:
                await new.confirms_more()
                assert await old.ends() == 1
                assert old.said("failed")[0].startswith("FencedError")
                await scene.finish(new)


async def test_a_claim_can_go_on_after_each_refused_write(s3):
    """MinIO drops the connection then, and under load the next request may already be on it."""

    async def insist(key):
        bucket = open_bucket(s3, writing=True)
        assert [await bucket.create(key, b"claim") for _ in range(50)] == [True] + [False] * 49

    await asyncio.gather(*map(insist, "abcdef"))
