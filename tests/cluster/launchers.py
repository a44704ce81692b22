"""What every Launcher must do. A subclass has the fixture `workers`, which gives the handles of two Probes."""

import asyncio
import os
import signal
import threading
from contextlib import suppress

import pytest

from flowlet import FlowletError, StepError
from flowlet.cli.logs import users_traceback
from flowlet.core.peer import Unreachable
from tests.helpers import until

from .probe import Picky, Unloadable, is_gone


async def when_reached(worker, *call):
    """On Ray a peer may hear of a restart later than the supervisor."""
    while True:
        with suppress(Unreachable):
            return await worker.call(*call)
        await asyncio.sleep(0.01)


class Calls:
    """These leave the workers as they were, so they can share them."""

    async def test_workers_reach_each_other_and_themselves(self, workers):
        pids = [await worker.call("pid") for worker in workers]
        assert len({*pids, os.getpid()}) == 3
        assert [await worker.call("everyone") for worker in workers] == [pids, pids]

    async def test_large_and_small_calls_overlap(self, workers):
        values = [[os.urandom(size), b"", bytearray(size)] for size in (5_000_000, 0, 70_000, 1, 1_000_000)]
        assert await asyncio.gather(*(workers[0].call("relay", 1, "echo", value) for value in values)) == values

    async def test_a_cancelled_caller_cancels_its_call(self, workers):
        polls = [asyncio.create_task(workers[0].call("relay", 1, "poll")) for _ in range(20)]
        await workers[1].call("until_polls", 20)
        for poll in polls:
            poll.cancel()
        await workers[1].call("until_polls", 0)

    async def test_an_error_keeps_its_class_its_cause_and_its_traceback(self, workers):
        with pytest.raises(StepError) as caught:
            await workers[0].call("relay", 1, "fail", "step")
        error = caught.value
        assert str(error) == "step 'parse' failed on {'id': 1}: KeyError: 'price'"
        assert (error.step, error.record, repr(error.__cause__)) == ("parse", {"id": 1}, "KeyError('price')")
        assert users_traceback(error.__cause__).endswith("""in fail\n    {}["price"]\nKeyError: 'price'""")

    async def test_an_error_that_pickle_cannot_carry_keeps_its_class_and_message(self, workers):
        with pytest.raises(StepError, match="Picky: 7: too high") as caught:
            await workers[0].call("fail", "record")
        cause = caught.value.__cause__
        assert (caught.value.step, type(cause), str(cause), cause.code) == ("parse", Picky, "7: too high", 7)

    async def test_a_methods_own_connection_error_is_no_death(self, workers):
        with pytest.raises(ConnectionResetError, match="the database"):
            await workers[0].call("relay", 1, "fail", "connection")

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (("fail", "local"), "Local: only here"),
            (("fail", "cancelled"), r"fail\(\) was cancelled inside the other process"),
            (("fail", "unpicklable"), r"the result of fail\(\) cannot be pickled"),
            (("fail", "unloadable"), r"the result of fail\(\) cannot be unpickled"),
            (("echo", threading.Lock()), r"the arguments of echo\(\) cannot be pickled"),
            (("echo", Unloadable()), "the arguments of a call cannot be unpickled"),
        ],
    )
    async def test_what_cannot_cross_is_a_clear_error(self, workers, call, message):
        with pytest.raises(FlowletError, match=message) as caught:
            await workers[0].call(*call)
        assert type(caught.value) is FlowletError
        assert await workers[0].call("echo", 1) == 1

    async def test_a_frozen_worker_holds_up_only_its_own_calls(self, workers):
        pid, large = await workers[0].call("relay", 1, "pid"), bytes(10_000_000)
        os.kill(pid, signal.SIGSTOP)
        try:
            held = asyncio.gather(workers[1].call("echo", large), workers[0].call("relay", 1, "echo", large))
            for _ in range(20):
                assert await workers[0].call("relay", 0, "echo", 1) == 1
            assert not held.done()
        finally:
            os.kill(pid, signal.SIGCONT)
        assert await held == [large, large]

    async def test_a_death_ends_the_calls_under_way_and_a_replacement_answers(self, workers):
        pid = await workers[1].call("pid")
        polls = [asyncio.create_task(call) for call in (workers[1].call("poll"), workers[0].call("relay", 1, "poll"))]
        await workers[1].call("until_polls", 2)
        os.kill(pid, signal.SIGKILL)
        later = workers[1].call("pid"), workers[0].call("relay", 1, "pid")
        for error in await asyncio.gather(*polls, *later, return_exceptions=True):
            assert isinstance(error, Unreachable) and "worker 1" in str(error)
        await workers[1].replace()
        assert pid != await workers[1].call("pid") == await when_reached(workers[0], "relay", 1, "pid")

    async def test_a_frozen_worker_can_be_replaced(self, workers):
        pid = await workers[1].call("pid")
        poll = asyncio.create_task(workers[1].call("poll"))
        await workers[1].call("until_polls", 1)
        os.kill(pid, signal.SIGSTOP)
        await workers[1].replace()
        with pytest.raises(Unreachable):
            await poll
        assert await workers[1].call("get", "polls") == 0
        await until(lambda: is_gone(pid))
