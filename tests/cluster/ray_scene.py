"""A job's folder, the drivers that run it on a RayCluster, and the check of its output."""

import asyncio
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.helpers import read_json_lines, until

from . import ray_job

PATIENCE = 120


class Scene:
    def __init__(self, cluster, folder, remote):
        self.cluster, self.folder, self.remote = cluster, folder, remote
        self.fed = 0
        shutil.copy(ray_job.__file__, folder / "job.py")
        self.feed(0)

    def feed(self, count, *, last=False):
        self.fed += count
        (draft := self.folder / "limit.draft").write_text(f"{self.fed} {'last' * last}")
        draft.replace(self.folder / "limit")

    async def keep_feeding(self):
        while True:
            self.feed(100)
            await asyncio.sleep(0.05)

    def run(self, workers):
        options = ["--workers", str(workers), "--ray", self.cluster.address, "--remote", self.remote]
        return self.driver("-m", "flowlet", "run", "job.py:make", *options, "--restarts", "3", "--interval", "0.2")

    @contextmanager
    def driver(self, *arguments):
        # The temporary state of a driver that is killed goes with the cluster.
        environment = self.cluster.environment | {"TMPDIR": str(self.cluster.folder)}
        environment["FLOWLET_SET_ROWS"] = "rows.jsonl"  # The nodes do not have it.
        with (self.folder / "log").open("ab") as log:
            command = [sys.executable, *arguments]
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        try:
            yield self.process
        finally:
            self.process.kill()
            self.process.wait()

    def log(self):
        return (self.folder / "log").read_text()

    def pid_of(self, index):
        [path] = self.cluster.folder.glob(f"*/flowlet-*/*-{index}-*/*/*/pid")
        return int(path.read_text())

    async def closes_a_window(self):
        """One that is not fed yet, so it takes every worker."""
        start, totals = self.fed + ray_job.WINDOW_MS - self.fed % ray_job.WINDOW_MS, self.folder / "totals.jsonl"
        closed = f",{start},".encode()
        await self._until(lambda: totals.exists() and closed in totals.read_bytes()[-100_000:])
        assert self.process.poll() is None, self.log()

    async def ends_well(self):
        await self._until(lambda: False)
        assert self.process.returncode == 0, self.log()
        await until(lambda: not self.cluster.workers())

    async def _until(self, condition):
        try:
            await until(lambda: self.process.poll() is not None or condition(), PATIENCE)
        except TimeoutError:
            raise AssertionError(self.log()) from None

    def check(self):
        """Every record once, each key's numbers from 1 on in order, and each window once with its whole sum."""
        rows, numbers, sums = read_json_lines(self.folder / "rows.jsonl"), defaultdict(list), Counter()
        assert sorted(time for _, _, time in rows) == list(range(self.fed))
        for key, number, _ in rows:
            numbers[key].append(number)
        assert all(each == list(range(1, len(each) + 1)) for each in numbers.values())
        for each in map(ray_job.record, range(self.fed)):
            sums[each["key"], each["ts"] - each["ts"] % ray_job.WINDOW_MS] += each["amount"]
        assert sorted(read_json_lines(self.folder / "totals.jsonl")) == sorted([*key, sums[key]] for key in sums)
        return len(sums)
