"""An owner that is frozen, replaced and woken publishes nothing twice and confirms nothing."""

import random
import signal

import pytest

from flowlet.remote.layout import Listing
from tests.sql.targets import ON_ONE_SERVER

from .parts import objects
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


async def test_a_woken_owner_is_fenced_after_a_collection(s3, postgres, tmp_path):
    async with set_up(tmp_path, s3, postgres) as scene:
        await freeze_replace_and_wake(scene, "collection", restarts=True, last=True)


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
                assert await old.ends() == 1
                assert old.said("failed")[0].startswith("FencedError")
                await scene.finish(new)
