"""What the Flink contestants share: a cluster inside one JVM, with one slot and a checkpoint every second."""

import json
import os
import sys
import sysconfig
import tempfile
from datetime import datetime
from pathlib import Path
from time import sleep

from pyflink.common import Configuration
from pyflink.datastream import StreamExecutionEnvironment
from pyflink.table import StreamTableEnvironment, TableDescriptor

from benchmarks.bids import DELAY_MS

os.environ |= {
    # The throughput collector, with about the memory that Flink's own configuration gives its two processes.
    "JVM_ARGS": f"-XX:+UseParallelGC -Xmx3g -Djava.io.tmpdir={tempfile.gettempdir()}",
    "ROOT_LOG_LEVEL": "WARN",
    # The interpreter inside the JVM does not know that it belongs to a virtual environment.
    "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], sysconfig.get_path("purelib")]),
    # Without this, a local job starts a pool of Python workers that listens on every interface.
    "_python_worker_execution_mode": "process",
}
SETTINGS = {
    "parallelism.default": "1",
    "execution.checkpointing.interval": "1 s",
    # State as objects on the heap is quicker than RocksDB, and these states fit.
    "state.backend.type": "hashmap",
    # Chained operators hand records on without copying them.
    "pipeline.object-reuse": "true",
    # A failure is reported, and not retried for ever.
    "restart-strategy.type": "none",
    "table.local-time-zone": "UTC",
    "python.executable": sys.executable,
    "jobmanager.bind-host": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
}


def json_table(name, path, columns, time="ts"):
    """The JSON reader skips the fields that a query does not use."""
    return f"""
        CREATE TABLE {name} (
            {columns}, t AS TO_TIMESTAMP_LTZ({time}, 3), WATERMARK FOR t AS TO_TIMESTAMP_LTZ(ts - {DELAY_MS}, 3)
        ) WITH ('connector' = 'filesystem', 'path' = '{path.replace("'", "''")}', 'format' = 'json')"""


def bids_table(path):
    return json_table("bid", path, "auction INT, bidder INT, price INT, channel STRING, ts BIGINT")


def run_table(build, rows, **settings):
    """Runs the table that `build` makes. Unless its rows are wanted they are dropped, which costs less than a sum."""
    with tempfile.TemporaryDirectory() as directory:
        state, output, configuration = Path(directory, "state"), Path(directory, "output"), Configuration()
        for name, value in {**SETTINGS, "execution.checkpointing.dir": state.as_uri(), **settings}.items():
            configuration.set_string(name, value)
        streams = StreamExecutionEnvironment.get_execution_environment(configuration)
        sink = TableDescriptor.for_connector("blackhole")
        if rows is not None:
            sink = TableDescriptor.for_connector("filesystem").option("path", str(output)).format("debezium-json")
        job = build(streams, StreamTableEnvironment.create(streams)).execute_insert(sink.build()).get_job_client()
        checkpoints = _wait(job.get_job_execution_result(), state)
        if rows is not None:
            rows += _added_rows(output)
    return checkpoints


def _wait(result, state):
    """A job that ends deletes its checkpoints, so they are counted while it runs."""
    newest = 0
    while not result.done():
        newest = max([newest, *(int(path.parent.name[4:]) for path in state.glob("*/chk-*/_metadata"))])
        sleep(0.1)
    result.result()
    return newest


def _added_rows(output):
    for part in sorted(output.glob("part-*"), key=lambda part: int(part.name.rpartition("-")[2])):
        for change in map(json.loads, part.read_text().splitlines()):
            if change["after"]:
                yield [_epoch_ms(value) if name.endswith("_at") else value for name, value in change["after"].items()]


def _epoch_ms(timestamp):
    return round(datetime.fromisoformat(f"{timestamp}Z").timestamp() * 1000)
