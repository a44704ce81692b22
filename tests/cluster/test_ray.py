import asyncio
import os
import signal
import subprocess
import sys

import pytest

from flowlet.cluster.scratch import take_folder
from tests.helpers import until
from tests.remote.conftest import minio, s3  # noqa: F401

from .ray_cluster import ROOT, RayCluster
from .ray_scene import Scene

pytestmark = pytest.mark.xdist_group("ray")

CPUS = 3
DRIVER = """
import asyncio, signal
from flowlet.cluster.ray import RayActors
from tests.cluster.probe import Probe

async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
    async with RayActors(Probe, "auto").launch(2) as workers:
        print("up", flush=True)
        await stop.wait()
        await asyncio.sleep(4)  # Ray's own handler would abort the process after three seconds.
        print("stopping", flush=True)
        await workers[0].call("hold_the_gil")

asyncio.run(main())
"""
FROM_PYTHON = """
import asyncio, sys
from flowlet import Checkpoints, Restart
from flowlet.cluster import Cluster

async def main(address, remote):
    checkpoints = Checkpoints("state", remote=remote, interval=0.2)
    async with Cluster("job.py:flow", workers=2, ray=address, checkpoints=checkpoints, restart=Restart(3)) as job:
        await job.wait()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(CPUS) as cluster:
        yield cluster


@pytest.mark.soak
@pytest.mark.parametrize("marks", ["not soak", "soak"])
def test_the_launcher(cluster, marks):
    command = [sys.executable, "-m", "pytest", "-q", "--timeout=60", "-m", marks, "tests/cluster/ray_driver.py"]
    environment = cluster.environment | {"FLOWLET_TEST_RAY": cluster.address, "FLOWLET_TEST_CPUS": str(CPUS)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.soak
async def test_a_driver_outlives_sigterm_and_its_actors_do_not_outlive_it(cluster):
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    with subprocess.Popen([sys.executable, "-c", DRIVER], cwd=ROOT, env=environment, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"up\n"
            driver.send_signal(signal.SIGTERM)
            assert driver.stdout.readline() == b"stopping\n"
            assert b"holding" in driver.stdout.readline()
            assert len(cluster.workers()) == 2
        finally:
            driver.kill()
    await until(lambda: not cluster.workers())


async def test_a_flow_runs_on_ray(cluster, tmp_path):
    scene = Scene(cluster, tmp_path, (tmp_path / "remote").as_uri())
    scene.feed(12_000, last=True)
    with scene.run(workers=2):
        await scene.ends_well()
    scene.check()


@pytest.mark.soak
async def test_output_is_exact_through_lost_nodes_and_rescaling(s3, tmp_path):  # noqa: F811
    with RayCluster(cpus=0) as cluster:
        for _ in range(3):
            cluster.add_node(cpus=3)
        scene = Scene(cluster, tmp_path, s3)
        feeding = asyncio.create_task(scene.keep_feeding())

        async def lose_node_of(index):
            await asyncio.to_thread(cluster.lose_node_of, pid := scene.pid_of(index))
            await scene.closes_a_window()
            assert scene.pid_of(index) != pid
            await asyncio.to_thread(cluster.add_node, cpus=3)

        with scene.run(workers=3):
            await scene.closes_a_window()
            assert len({worker.ppid() for worker in cluster.workers()}) == 3, "they are not spread over the nodes"
            await lose_node_of(1)
            await lose_node_of(0)
        # That has killed the driver. Its successor has no directory, and finds records between the workers.
        with scene.run(workers=5) as driver:
            await scene.closes_a_window()
            await lose_node_of(3)
            driver.terminate()
            await scene.ends_well()
        with scene.driver("-c", FROM_PYTHON, cluster.address, s3):
            await scene.closes_a_window()
            os.kill(scene.pid_of(0), signal.SIGKILL)
            await scene.closes_a_window()
            feeding.cancel()
            scene.feed(0, last=True)
            await scene.ends_well()
    print(f"{scene.fed} records, {scene.check()} windows, {scene.log().count('restarts in')} restarts")


def test_a_launch_removes_the_folders_that_nobody_holds_except_its_own(tmp_path):
    (tmp_path / "killed-0" / "state").mkdir(parents=True)
    take_folder(tmp_path, "running", "0")
    assert sorted(os.listdir(tmp_path)) == ["running-0"]
    (tmp_path / "new-1").mkdir()
    take_folder(tmp_path, "new", "0")
    assert sorted(os.listdir(tmp_path)) == ["new-0", "new-1", "running-0"]


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['ray'] = None; import flowlet.cluster.ray"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtra: running on Ray needs the extra `ray`" in done.stderr
