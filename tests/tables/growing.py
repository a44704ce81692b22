"""A flow that gains tables, for the tests of fills. With GROWING set it is a target, which may kill its process."""

import asyncio
import os
import signal
from pathlib import Path

import orjson

from flowlet import Flow, agg
from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import IterableSource
from flowlet.runtime.filler import Filler
from flowlet.store.image import open_image


def logged(table, path):
    changes = table.changes().map(lambda change: (change.key, change.old, change.new), name=f"{path.stem} tuples")
    changes.sink(JsonLinesSink(path), name=f"{path.stem} changes")


def refuse_sevens(value):
    if value % 100 == 7:
        raise ValueError(value)
    return -value


def build(folder, grown, parallelism=1):
    """`rows.jsonl` has `[key, value]`, and `asks.jsonl` keys to look up."""
    flow = Flow("growing")
    rows, asks = (
        flow.source(JsonLinesSource(folder / f"{name}.jsonl", follow=True, poll_interval=0.01), name=name)
        for name in ("rows", "asks")
    )
    base = rows.key_by(0, name="by key").aggregate(agg.Last(1), name="base", parallelism=parallelism)
    logged(base, folder / "base.jsonl")
    if grown:
        negated = base.map_values(refuse_sevens, name="negated", on_error="dead_letter", parallelism=2)
        sums = negated.group_by(lambda row: row.key % 10, name="digit").aggregate(agg.Sum("value"), name="sums")
        logged(negated, folder / "negated.jsonl")
        asks.key_by(int, name="by ask").lookup(sums, name="find").sink(
            JsonLinesSink(folder / "found.jsonl"), name="out"
        )
        flow.dead_letters.map(lambda letter: letter.record.key, name="keys").sink(
            JsonLinesSink(folder / "dead.jsonl"), name="dead"
        )
    return flow


def regrouped(folder, supervisor=None):
    """With its supervisor's pid, the second of two workers dies before its first checkpoint, but after the other's."""
    write = CheckpointWriter.write

    async def write_or_die(self, manifest):
        if self.plan.graph.share.worker:
            while not manifest_in(self.store.path.parent.with_name("0"))["dropped"]:
                await asyncio.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        await write(self, manifest)

    if supervisor not in (None, os.getpid()):
        CheckpointWriter.write = write_or_die
    flow = Flow("regrouped")
    rows = flow.source(JsonLinesSource(folder / "rows.jsonl", follow=True, poll_interval=0.01), name="rows")
    base = rows.key_by(int, name="by key").aggregate(agg.Count(), name="base")
    base.group_by(lambda row: row.key % 10, name="digit").aggregate(agg.Count(), name="sizes")
    return flow


def finite(grown):
    flow = Flow("finite")
    base = flow.source(IterableSource(range(9)), name="rows").key_by(int).aggregate(agg.Count(), name="base")
    if grown:
        base.map_values(abs, name="copy")
    return flow


def manifest_in(store):
    with open_image(store) as image:
        return read_manifest(image)


if "GROWING" in os.environ:
    scene = orjson.loads(os.environ["GROWING"])
    flow = build(Path(scene["folder"]), scene["grown"], scene["parallelism"])
    put, sent = Filler._put, 0

    def put_and_die(self, fill, edge, found):
        """Asks for checkpoints on the way, and dies once one holds a part of the fill."""
        global sent
        put(self, fill, edge, found)
        sent += len(found)
        self._execution.demand.make()
        if sent > scene["dies_after"] and b'"fills"' in self._execution.store.get(MANIFEST):
            os.kill(os.getpid(), signal.SIGKILL)

    if scene.get("dies_after"):
        from flowlet.store.addresses import MANIFEST

        Filler._put = put_and_die
