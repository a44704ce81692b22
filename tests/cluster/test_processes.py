import asyncio
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import pytest_asyncio

from flowlet.cluster.processes import Processes
from flowlet.core.peer import Unreachable
from tests.helpers import until

from .launchers import Calls
from .probe import Probe, broken, is_gone

SUPERVISOR = """
import asyncio, os, sys
from flowlet.cluster.processes import Processes
from tests.cluster.probe import Probe

async def main():
    async with Processes(Probe).launch(2) as workers:
        print(*await workers[0].call("everyone"), await workers[0].call("fork"), flush=True)
        await workers[0].call("hold_the_gil")

asyncio.run(main())
"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """After `tmp_path`, which would else be made in here."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.mark.xdist_group("processes")
@pytest.mark.asyncio(loop_scope="class")
class TestCalls(Calls):
    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def workers(cls):
        async with Processes(Probe).launch(2) as workers:
            yield workers

    async def test_a_death_says_why(self, workers):
        with pytest.raises(Unreachable, match=r"worker 0 .* has exited with code 3"):
            await workers[0].call("exit", 3)
        await workers[0].replace()
        await workers[0].call("fork")  # Its copies of the sockets must not hide the death.
        os.kill(await workers[1].call("relay", 0, "pid"), signal.SIGKILL)
        with pytest.raises(Unreachable, match=r"worker 0 .* was killed by SIGKILL"):
            await workers[0].call("pid")
        with pytest.raises(Unreachable):
            await workers[1].call("relay", 0, "pid")
        await workers[0].replace()


async def test_workers_live_like_their_supervisor_and_leave_nothing(temp, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setenv("COLOUR", "green")
    async with Processes(Probe).launch(2) as workers:
        folder, path, environment = await workers[0].call("surroundings")
        assert (folder, path, environment["COLOUR"]) == (os.getcwd(), sys.path, "green")
        assert await workers[0].call("get", "cache") is None
        assert [stat.S_IMODE(each.stat().st_mode) for each in temp.iterdir()] == [0o700]
        await workers[0].call("say", "hello")
        await workers[0].call("leave_open", "file")
        pids = await workers[0].call("everyone")
        os.kill(pids[1], signal.SIGSTOP)
    assert not any(map(psutil.pid_exists, pids)) and not list(temp.iterdir())
    assert capfd.readouterr() == ("hello\n", "") and Path("file").read_text() == "buffered"
    for call in (workers[0].call("pid"), workers[0].replace()):
        with pytest.raises(Unreachable):
            await call


async def test_workers_take_no_notice_of_stop_signals_even_while_they_start(tmp_path, monkeypatch):
    (long := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    before = set(psutil.Process().children())

    async def pester():
        while True:
            await asyncio.sleep(0.02)
            for child in set(psutil.Process().children()) - before:
                child.send_signal(signal.SIGTERM)
                child.send_signal(signal.SIGINT)

    pestering = asyncio.create_task(pester())
    async with Processes(Probe).launch(1) as [worker]:
        pestering.cancel()
        os.killpg(os.getpgid(await worker.call("pid")), signal.SIGTERM)
        assert await worker.call("relay", 0, "echo", 1) == 1


async def test_a_worker_that_cannot_be_made_fails_the_launch(temp):
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match="no worker today"):
        async with Processes(broken).launch(2):
            pass
    assert set(psutil.Process().children()) <= before and not list(temp.iterdir())


async def test_a_killed_supervisor_leaves_nothing(temp):
    environment = os.environ | {"TMPDIR": str(temp)}
    with subprocess.Popen([sys.executable, "-c", SUPERVISOR], stdout=subprocess.PIPE, env=environment) as supervisor:
        try:
            # The last is a worker's own child. Only the janitor ends it, as it does the workers where Linux does not.
            pids = [int(pid) for pid in supervisor.stdout.readline().split()]
            assert supervisor.stdout.readline() == b"holding\n"
            for pid in pids[1:]:
                os.kill(pid, signal.SIGSTOP)
        finally:
            supervisor.kill()
    await until(lambda: all(map(is_gone, pids)) and not list(temp.iterdir()))


@pytest.mark.soak
async def test_128_workers_all_call_each_other_within_the_limit_of_macos():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        async with Processes(Probe).launch(128) as workers:
            seen = await asyncio.gather(*(worker.call("everyone") for worker in workers))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(set(seen[0])) == 128 and seen == [seen[0]] * 128
