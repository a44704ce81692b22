"""The flow of test_kills.py. The supervisor's process kills itself at the point that the environment names."""

import os
import signal

from flowlet import EventTime, Flow, agg, windows
from flowlet.cluster import stores
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from tests.kafka.worker import WINDOW_MS, patch

IN_A_RESCALE = {
    "before the new stores": (stores.Redistribution, "write", "before"),
    "amid the new stores": (stores, "_put_manifest", "after"),
    "before the switch": (stores.Stores, "_commit", "before"),
    "after the switch": (stores.Stores, "_commit", "after"),
}


def number(count, record):
    count = (count or 0) + 1
    return count, (record["key"], count, record["ts"])


if "KILLED_SCENE" in os.environ:
    address, origin, totals, numbered, path = os.environ["KILLED_SCENE"].split("\n")
    if point := os.environ.get("KILLED_AT"):
        owner, name, when = IN_A_RESCALE[point]
        patch(owner, name, 1, **{when: lambda: os.kill(os.getpid(), signal.SIGKILL)})
    flow = Flow("killed")
    by_key = flow.source(KafkaSource(address, origin), time=EventTime("ts", unit="ms")).key_by("key")
    sums = by_key.window(windows.Tumbling(WINDOW_MS / 1000)).aggregate(agg.Sum("amount"))
    sums.map(lambda result: (result.key, result.start_ms, result.value)).sink(KafkaSink(address, totals, key=0))
    rows = by_key.stateful_map(number)
    rows.sink(KafkaSink(address, numbered, key=0))
    rows.sink(JsonLinesSink(path))
