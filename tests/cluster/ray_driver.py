"""The tests of RayActors that import Ray. test_ray.py runs them in a process of their own, beside its cluster."""

import asyncio
import os
from pathlib import Path

import pytest
import pytest_asyncio
import ray

from flowlet import FlowError, JobError
from flowlet.cluster.ray import RayActors
from flowlet.core.peer import Unreachable
from tests.helpers import until
from tests.java import HOST, free_ports

from .launchers import Calls
from .probe import Probe, broken, is_gone

# A KeyError without the tests' cluster, so that these never look for another.
ADDRESS = os.environ["FLOWLET_TEST_RAY"]


@pytest.mark.parametrize("address", ["local", "", "ray://127.0.0.1:1", "127.0.0.1", "127.0.0.1:99999"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(FlowError, match="'auto' or the HOST:PORT"):
        RayActors(Probe, address)


async def test_a_cluster_that_is_not_there_is_a_clear_error():
    assert not ray.is_initialized()
    with pytest.raises(JobError, match=r"cannot join the Ray cluster at .*refused"):
        async with RayActors(Probe, f"{HOST}:{free_ports(0)[0]}").launch(1):
            pass


@pytest.mark.asyncio(loop_scope="class")
class TestCalls(Calls):
    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def workers(cls):
        async with RayActors(Probe, ADDRESS).launch(2) as workers:
            yield workers
            caches = [await worker.call("get", "cache") for worker in workers]
            pids = [await worker.call("pid") for worker in workers]
            assert len(set(caches)) == 2 and all(cache.is_relative_to(os.environ["RAY_TMPDIR"]) for cache in caches)
            assert all(cache.is_dir() for cache in caches)
        assert not any(cache.exists() for cache in caches)
        await until(lambda: all(map(is_gone, pids)))

    async def test_workers_start_in_the_drivers_folder(self, workers):
        assert (await workers[0].call("surroundings"))[0] == os.getcwd()

    @pytest.mark.soak  # Ray waits five seconds before it uses force.
    async def test_a_frozen_worker_can_be_replaced(self, workers):
        await super().test_a_frozen_worker_can_be_replaced(workers)

    @pytest.mark.soak
    async def test_more_long_polls_than_rays_default_leave_room_for_other_calls(self, workers):
        polls = [asyncio.create_task(workers[0].call("poll")) for _ in range(1500)]
        await workers[0].call("until_polls", 1500)
        for poll in polls:
            poll.cancel()
        await workers[0].call("until_polls", 0)

    @pytest.mark.soak
    async def test_calls_may_be_cancelled_at_any_moment(self, workers):
        pids = [await worker.call("pid") for worker in workers]
        for number in range(1000):
            call = asyncio.create_task(workers[0].call("relay", 1, "echo", bytes(number % 3 * 100_000)))
            await asyncio.sleep(number % 17 / 2000)
            call.cancel()
        assert await workers[0].call("everyone") == pids


@pytest.mark.soak
async def test_a_restarted_actor_is_blank_until_it_is_replaced_and_keeps_its_folder():
    async with RayActors(Probe, ADDRESS).launch(1) as [worker]:
        (await worker.call("get", "cache") / "kept").write_text("state")
        with pytest.raises(Unreachable, match="its process or its node has died"):
            await worker.call("exit", 3)
        while "not set up yet" not in str(*await asyncio.gather(worker.call("pid"), return_exceptions=True)):
            await asyncio.sleep(0.1)
        for _ in range(2):  # The second time it is alive and well.
            await worker.replace()
            assert await worker.call("read", await worker.call("get", "cache") / "kept") == "state"
        ray.kill(worker._actor)
        with pytest.raises(Unreachable):
            await worker.call("poll")
        with pytest.raises(Unreachable, match=r"does not restart worker 0: .*killed by `ray.kill`"):
            await worker.replace()


@pytest.mark.soak
async def test_workers_wait_aloud_for_cpus_unless_they_run_briefly(caplog):
    launcher, count = RayActors(Probe, ADDRESS), int(os.environ["FLOWLET_TEST_CPUS"]) + 1
    async with launcher.launch(count, briefly=True) as workers:
        assert len(set(await workers[0].call("everyone"))) == count
    waiting = asyncio.create_task(launcher.launch(count).__aenter__())
    await until(lambda: f"of {count} workers. Each needs a free CPU" in caplog.text)
    waiting.cancel()
    await asyncio.wait([waiting])
    await until(lambda: ray.available_resources().get("CPU") == count - 1)


@pytest.mark.soak
async def test_a_worker_that_cannot_be_made_fails_the_launch():
    with pytest.raises(ValueError, match="no worker today"):
        async with RayActors(broken, ADDRESS).launch(1):
            pass


@pytest.mark.soak
async def test_the_programs_own_connection_and_working_dir_are_used(tmp_path):
    (tmp_path / "job.py").write_text("shipped")
    ray.shutdown()
    ray.init(ADDRESS, runtime_env={"working_dir": str(tmp_path), "env_vars": {"PYTHONPATH": os.getcwd()}})
    async with RayActors(Probe, f"{HOST}:{free_ports(0)[0]}").launch(1) as [worker]:
        assert await worker.call("read", "job.py") == "shipped"
        assert Path((await worker.call("surroundings"))[0]).is_relative_to(os.environ["RAY_TMPDIR"])
