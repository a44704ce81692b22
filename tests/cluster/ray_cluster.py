"""A Ray cluster of the tests' own on 127.0.0.1. As a program, this holds its nodes until its input ends.

No process of pytest imports Ray, which would change its threads, its signal handlers and `sys.path`.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.java import HOST, skip_unless_ci

ROOT = Path(__file__).parents[2]
# Ray notices a lost node in about three seconds, and not in fifteen.
_SETTINGS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
# This module needs the tests' libraries. The nodes do not inherit `sys.path`, and so do not get them.
_BORROWING = f"import runpy, sys; sys.path += {sys.path!r}; runpy.run_module({__name__!r}, run_name='__main__')"


def need_ray():
    if find_spec("ray") is None:
        (pytest.skip if sys.version_info >= (3, 15) else skip_unless_ci)("Ray is not installed")


class RayCluster:
    """The head has `cpus`. Drivers need `environment`, and the nodes also get what is in `os.environ` at the start.

    `python` is that of another environment, for the nodes to run on.
    """

    def __init__(self, cpus, python=None):
        self._cpus = cpus
        self._command = [sys.executable, "-m", __name__] if python is None else [python, "-c", _BORROWING]

    def __enter__(self):
        need_ray()
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Short, for the paths of Ray's sockets.
        # Without this file the head asks the clouds' metadata addresses, even with usage statistics off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback, also on Linux.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # Or it reports to its makers that reports are off.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        # In a session of its own, so that it lives to end the nodes when the tests are killed.
        self._process = subprocess.Popen(
            self._command,
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            self.address = self._ask("add", self._cpus)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def add_node(self, cpus=1):
        self._ask("add", cpus)

    def lose_node_of(self, pid):
        """Kills all processes of the node that runs this one, and deletes its disk."""
        self._ask("lose", pid)

    def workers(self):
        """The processes of flowlet's actors."""
        return self.processes("ray::FlowletWorker")

    def processes(self, name):
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if name in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def _ask(self, command, number):
        print(command, number, file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline().strip()
        assert reply, "Ray has failed: see the standard error"
        return reply


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _serve(folder, replies):
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(shutdown_at_exit=False), {}
    os.chdir(folder)  # A node does not start in the job's folder.
    for command, number in map(str.split, sys.stdin):
        if command == "add":
            disk = tempfile.mkdtemp(dir=folder, prefix="") if nodes else str(folder / "ray")
            head = {} if nodes else {"include_dashboard": False, "no_monitor": True, "_system_config": _SETTINGS}
            node = cluster.add_node(
                num_cpus=int(number), node_ip_address=HOST, object_store_memory=100 * 2**20, temp_dir=disk, **head
            )
            nodes[node.all_processes["raylet"][0].process.pid] = node, disk
        else:
            [raylet] = [parent for parent in psutil.Process(int(number)).parents() if parent.pid in nodes]
            node, disk = nodes.pop(raylet.pid)
            _kill([raylet, *raylet.children(recursive=True)])
            cluster.remove_node(node, allow_graceful=False)
            shutil.rmtree(disk, ignore_errors=True)
        print(cluster.address, file=replies, flush=True)


if __name__ == "__main__":
    home, replies = Path(os.environ["RAY_TMPDIR"]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _serve(home, replies)
    finally:
        _kill(everything := psutil.Process().children(recursive=True))
        psutil.wait_procs(everything, timeout=0.5)
        shutil.rmtree(home, ignore_errors=True)
