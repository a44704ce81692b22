"""Bytewax on two processes, with one file for each.

Its watermarks are by key and know nothing of files, so its windows wait for the end of the input, or records of the
slower process would be late.
"""

import multiprocessing
import socket
import sqlite3
import tempfile
from datetime import timedelta
from pathlib import Path

from bytewax.connectors.files import DirSource
from bytewax.dataflow import Dataflow
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.testing import cluster_main

from benchmarks.race.jobs import bytewax_file

bytewax_file.FileSource = lambda folder, batch_size: DirSource(Path(folder), batch_size=batch_size)
bytewax_file.DELAY_MS = 86_400_000


def work(job, folder, keep, directory, addresses, number, results):
    flow = Dataflow(job)
    whole_rows = getattr(bytewax_file, job)(flow, folder, keep)
    recovery = RecoveryConfig(Path(directory))
    cluster_main(flow, addresses, number, epoch_interval=timedelta(seconds=1), recovery_config=recovery)
    results.put(whole_rows() if keep else [])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run(job, folder, rows):
    context, addresses = multiprocessing.get_context("fork"), [free_address(), free_address()]
    results = context.Queue()
    with tempfile.TemporaryDirectory() as directory:
        init_db_dir(Path(directory), 2)
        for number in range(2):
            arguments = job, folder, rows is not None, directory, addresses, number, results
            context.Process(target=work, args=arguments).start()
        found = [row for _ in addresses for row in results.get(timeout=280)]
        [[epochs]] = sqlite3.connect(Path(directory, "part-0.sqlite3")).execute("SELECT max(commit_epoch) FROM commits")
    if rows is not None:
        rows += found
    return epochs
