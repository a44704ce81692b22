import os
import signal
import subprocess
import sys

import pytest

from flowlet.cluster.scratch import take_folder
from tests.helpers import until

from .ray_cluster import ROOT, RayCluster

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


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(CPUS) as cluster:
        yield cluster


@pytest.mark.parametrize("marks", ["not soak", pytest.param("soak", marks=pytest.mark.soak)])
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
    assert "MissingExtra: running on Ray needs an extra: pip install 'flowlet-dataflow[ray]'" in done.stderr
