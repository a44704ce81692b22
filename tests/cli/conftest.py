import subprocess
import sys
import textwrap
import time

import pytest

PRELUDE = """\
import asyncio, os, time
from pathlib import Path
from flowlet import *
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import IterableSource, ListSink

class Quiet(Source):
    "Yields its records once, and then waits for as long as there is no file named `end`."
    def __init__(self, *records):
        self.records = list(records)
    async def read(self, context):
        if not context.positions:
            yield Chunk(self.records, 1)
        Path("ready").touch()
        while not Path("end").exists():
            await asyncio.sleep(0.01)

flow = Flow("test")
"""


class Project:
    """A folder in which real workers run."""

    def __init__(self, folder):
        self.folder = folder
        self.workers = []

    def write(self, code, name="job.py", prelude=PRELUDE):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(code))

    def run(self, *arguments, cwd=".", python=()):
        command = [sys.executable, *python, "-m", "flowlet", *arguments]
        return subprocess.run(command, cwd=self.folder / cwd, capture_output=True, text=True, timeout=120)

    def start(self, *arguments, target="job.py", **options):
        with (self.folder / "log").open("w") as log:
            command = [sys.executable, "-m", "flowlet", "run", target, *arguments]
            self.workers.append(subprocess.Popen(command, cwd=self.folder, **{"stderr": log, **options}))
        return self.workers[-1]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while True:
            alive = self.workers[-1].poll() is None
            if condition():
                return
            assert alive and time.monotonic() < deadline, self.log
            time.sleep(0.01)

    def wait_for_file(self, name):
        self.wait_until((self.folder / name).exists)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for worker in project.workers:
        worker.kill()
        worker.wait()
