"""The time from starting a `flowlet run` process, on a new state directory, to the first record that it prints."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bids import bids_file

PROGRAM = """
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSource

flow = Flow("first")
bids = flow.source(JsonLinesSource({path!r}))
bids.filter(lambda bid: bid["price"] > 2000).for_each(lambda bid: print(bid, flush=True))
"""


def seconds_to_first_output():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "first.py").write_text(PROGRAM.format(path=str(bids_file(100_000))))
        command = [Path(sys.executable).with_name("flowlet"), "run", "first.py", "--state", "state"]
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as worker:
            first = worker.stdout.readline()
            seconds = time.perf_counter() - began
            worker.kill()
            if not first:
                raise SystemExit(f"flowlet run printed no record:\n{worker.stderr.read().decode()}")
    return seconds
