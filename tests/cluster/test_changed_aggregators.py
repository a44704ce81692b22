"""Sketches cross between real workers as partial results, and a Fields changes its parts under them."""

import os
from functools import reduce
from pathlib import Path

import pytest

from flowlet import Checkpoints, EventTime, Flow, agg, windows
from flowlet.cluster import Cluster
from flowlet.connectors.files import JsonLinesSink
from tests.cluster import shop
from tests.helpers import until
from tests.sketch_library import needs_datasketches

FIRST = 600


def sketches():
    return {"ids": agg.ApproxCountDistinct("id"), "median": agg.Quantile(0.5, "id")}


def __getattr__(name):
    """The flows `old` and `new`, which only the workers and their supervisor need."""
    if name not in ("old", "new"):
        raise AttributeError(name)
    folder, flow = Path(os.environ[shop.VARIABLE]), Flow("sketches")
    orders = flow.source(shop.Rationed(folder / "allowed"), time=EventTime("ts", unit="ms", delay=60), name="orders")
    orders.map("id", name="ids").sink(JsonLinesSink(folder / "seen.jsonl"), name="seen")
    figures = agg.Fields(**sketches(), **{"added": agg.Count()} if name == "new" else {"lost": agg.Max("amount")})
    results = orders.key_by("amount").window(windows.Tumbling(60)).aggregate(figures, name="window")
    results.map(lambda each: (each.key, each.value)).sink(JsonLinesSink(folder / "out.jsonl"), name="out")
    return flow


@needs_datasketches
@pytest.mark.soak
async def test_workers_give_what_one_sketch_gives_also_when_parts_come_and_go(tmp_path, monkeypatch):
    def cluster(name, allowed):
        (tmp_path / "allowed").write_text(str(allowed))
        target = f"tests.cluster.test_changed_aggregators:{name}"
        return Cluster(target, 2, checkpoints=Checkpoints(tmp_path / "state", interval=0.1))

    shop.set_up(tmp_path, monkeypatch)
    async with cluster("old", FIRST):
        await until(lambda: (seen := tmp_path / "seen.jsonl").exists() and seen.read_text().count("\n") == FIRST)
    async with cluster("new", len(shop.ORDERS) + 1) as job:
        await job.wait()
    whole, expected = agg.Fields(**sketches()), []
    for amount in range(9):
        own = [order for order in shop.ORDERS if order["amount"] == amount]
        added = sum(order["id"] >= FIRST for order in own)
        expected.append([amount, whole.result(reduce(whole.add, own, whole.create())) | {"added": added}])
    assert shop.output(tmp_path) == expected
