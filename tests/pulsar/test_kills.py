"""Exactly once, as another client sees it, through SIGKILLs of the worker."""

import asyncio
import os
import random
import signal
import sys
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import pytest

from tests.pulsar.flows import ON_ONE_BROKER
from tests.pulsar.outsider import TIMEOUT
from tests.pulsar.worker import KILL_POINTS

pytestmark = ON_ONE_BROKER

ROUND = 140


async def feed(server, topic, enough):
    """Returns how many numbers it has sent. The worker's key for each decides its partition."""
    sent = 0
    while not enough.done():
        numbers, sent = range(sent, sent + ROUND), sent + ROUND
        for partition in range(2):
            own = [number for number in numbers if number % 7 % 2 == partition]
            await server.send(f"{topic}-partition-{partition}", own, batch=9)
        await asyncio.wait([enough], timeout=0.05)
    return sent


@pytest.mark.parametrize("rounds", [1, pytest.param(15, marks=[pytest.mark.soak, pytest.mark.timeout(900)])])
async def test_each_result_is_seen_once_wherever_the_worker_is_killed(server, tmp_path, rounds):
    origin, target = server.topic(2), server.topic(2)
    points = random.Random(rounds).sample([*KILL_POINTS] * rounds, len(KILL_POINTS) * rounds)
    command = [sys.executable, "-m", "tests.pulsar.worker", server.url, server.admin_url, origin, target, tmp_path]
    worker = await asyncio.create_subprocess_exec(
        *command, *points, cwd=Path(__file__).parents[2], stdout=asyncio.subprocess.PIPE, process_group=0
    )
    try:
        report = asyncio.create_task(worker.stdout.readline())
        sent = await feed(server, origin, report)
        assert report.result() == b"killed %d\n" % len(points)
        expected = {key: list(accumulate(range(key, sent, 7))) for key in range(7)}
        results = []
        async with asyncio.timeout(TIMEOUT):
            while not all([key, totals[-1]] in results for key, totals in expected.items()):
                assert worker.returncode is None
                results = await server.values(target)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        await worker.wait()
    assert {key: [total for each, total in results if each == key] for key in range(7)} == expected
