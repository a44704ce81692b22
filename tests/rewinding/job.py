"""The flow of test_processes.py. The environment names its folder, its source, and where it is killed."""

import asyncio
import os
import signal
from pathlib import Path

from flowlet import Flow
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.cluster.stores import Stores
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import Concat, IterableSource
from tests.rewinding import moved
from tests.rewinding.parts import BY_SECOND, Log, events, tens


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def arm(point, folder):
    write, note_rewind = CheckpointWriter.write, Stores.note_rewind

    async def writing(writer, manifest):
        worker = writer.plan.graph.share.worker
        if point == "before the checkpoint":
            die()
        if point == "between the workers" and worker:
            await asyncio.Event().wait()
        await write(writer, manifest)
        if point == "between the workers":
            os.kill(int((folder / "state/pid").read_text()), signal.SIGKILL)
        die()

    async def noting(*arguments):
        if point == "after the note":
            await note_rewind(*arguments)
        die()

    if point.endswith("note"):
        Stores.note_rewind = noting
    else:
        CheckpointWriter.write = writing


class Replacement(JsonLinesSource):
    """Another class."""


class Topic(Log):
    """As a broker's source with start="latest". Its note says that the job has met the topic."""

    divisible = True

    async def open(self, context):
        await super().open(context)
        goes_back = context.rewind_ms is not None and not {"note 0", "note 1"} & context.positions.keys()
        for split, records in self.splits.items():
            context.set_position(split, context.positions.get(split, 0 if goes_back else len(records)))
        for note in ("note 0", "note 1"):
            context.set_position(note, True)


def expire(files):
    async def opening(context, open=files.open):
        await open(context)
        if context.rewind_ms is not None and context.owns("1.jsonl"):
            raise LookupError("the history has expired")

    files.open = opening


def build(folder, shape):
    if shape.startswith("moved "):
        return moved.build(folder, shape.removeprefix("moved "))
    kind = Replacement if "replaced" in shape else JsonLinesSource
    files = kind(folder / "in/*.jsonl", follow="following" in shape, poll_interval=0.02)
    if "lists" in shape:
        more = "more" in shape  # The record for `fast` is late, and says nothing of its watermark.
        files = Log(fast=events(0, 50) + [["a", 1]] * more, slow=[["c", 12]] + [["c", 45]] * more)
        files.divisible = True
    if shape == "topic":
        files = Topic(even=events(0, 55)[::2], odd=events(0, 55)[1::2], ends=True)
    if shape == "expired":
        expire(files)
    source = Concat(IterableSource([]), files) if "then" in shape else files
    flow = Flow("rewinding")
    tens(flow.source(source, name="in", time=BY_SECOND), JsonLinesSink(folder / "out.jsonl"))
    return flow


def __getattr__(name):
    if name != "flow":
        raise AttributeError(name)
    folder = Path(os.environ["REWINDING_FOLDER"])
    if point := os.environ.get("REWINDING_KILLED"):
        arm(point, folder)
    return build(folder, os.environ.get("REWINDING_SHAPE", ""))
