"""How many of a job's turns a host waits for, which is counted and not timed."""

import asyncio
import time
from statistics import median

from tests.engine.flows import collect, start


async def test_a_host_that_becomes_ready_during_a_full_turn_waits_for_no_other():
    loop, begun, waited = asyncio.get_running_loop(), [], []

    async def host(woken):
        waited.append(-await woken + len(begun))

    def slow(number):
        begun.append(number)
        # As a timer or a socket does: one round to note it, and one to run.
        loop.call_soon(futures[number].set_result, len(begun))
        time.sleep(0.002)
        return number

    futures = [loop.create_future() for _ in range(60)]
    flow, numbers = start(range(60))
    collect(numbers.map(slow).filter(lambda number: number == 59))
    await asyncio.gather(flow.run(), *map(host, futures))
    assert median(waited) == 0
