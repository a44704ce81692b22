"""A savepoint and a compacted store hold the state, and nothing that was deleted or replaced."""

import asyncio
import subprocess
import sys

import pytest
from click.testing import CliRunner

from flowlet import Flow
from flowlet.checkpoint import inspection
from flowlet.checkpoint.manifest import read_manifest
from flowlet.cli import main
from flowlet.connectors.app import Inbox
from flowlet.connectors.memory import ListSink
from flowlet.store.image import open_image
from tests.checkpoints.parts import at_rest, job_in

BYSTANDERS = [(f"bystander {number}", f"kept {number}") for number in range(300)]


class Remember:
    def on_record(self, record, ctx):
        states = value, items, entries = ctx.value("value"), ctx.list("list"), ctx.map("map")
        for each in states:
            each.clear()
        if (text := record[1]) is not None:
            value.set(text)
            items.append(text)
            entries[text] = text


def service():
    flow, inbox = Flow("test"), Inbox()
    keyed = flow.source(inbox, name="in").key_by(0)
    keyed.stateful_map(lambda _, record: (record[1], None), name="latest").sink(ListSink())
    keyed.process(Remember(), name="remember", parallelism=2)
    return flow, inbox


def entries_in(directory):
    with open_image(directory) as image:
        steps = read_manifest(image)["steps"]
        return {name: sorted(map(repr, inspection.entries(image, name, step))) for name, step in steps.items()}


async def lived(directory, first_cache, second_cache):
    lives = [[("erased person", "erased value"), ("renamed", "former name"), *BYSTANDERS]]
    lives.append([("erased person", None), ("renamed", "present name")])
    for records, cache_bytes in zip(lives, (first_cache, second_cache)):
        flow, inbox = service()
        async with job_in(directory, flow, batch_size=400, capacity=800, cache_bytes=cache_bytes) as job:
            await asyncio.gather(*(inbox.send(record) for record in records))
            await at_rest(job)
            await job.savepoint(directory.with_name(f"savepoint of {len(records)}"))
    return directory.with_name("savepoint of 2")


@pytest.mark.parametrize("caches", [(1 << 28, 1 << 28), (1, 1 << 28), (1, 1)], ids=["memory", "both", "disk"])
async def test_neither_copy_holds_a_deleted_key_or_a_replaced_value(tmp_path, caches):
    directory = tmp_path / "state"
    savepoint = await lived(directory, *caches)
    before = entries_in(directory)
    assert b"former name" in (directory / "state.mdb").read_bytes() or caches[1] == 1
    for command in (["savepoint", str(directory), str(tmp_path / "offline")], ["compact", str(directory)]):
        assert (await asyncio.to_thread(CliRunner().invoke, main, ["state", *command])).exit_code == 0
    for copy in (savepoint, tmp_path / "offline", directory):
        data = (copy / "state.mdb").read_bytes()
        assert [text for text in (b"erased", b"former name", b"present name") if text in data] == [b"present name"]
        assert entries_in(copy) == before
        assert "is sound" in (await asyncio.to_thread(CliRunner().invoke, main, ["state", "verify", str(copy)])).output


PROGRAM = """
import asyncio
from dataclasses import dataclass
from flowlet import Flow
from flowlet.connectors.memory import IterableSource, ListSink

@dataclass
class Name:
    text: str

class Names(IterableSource):
    async def read(self, context):
        async for chunk in super().read(context):
            yield chunk
            context.request_checkpoint()
            await asyncio.sleep(0.02)

flow = Flow("test")
names = [*enumerate("abcd"), (0, "former name"), *enumerate("efgh", 4), (0, "present name")]
keyed = flow.source(Names(names)).key_by(0)
keyed.stateful_map(lambda _, record: (Name(record[1]), None), name="names").sink(ListSink())
"""


def test_classes_of_the_users_are_loaded_only_from_the_flow_that_is_named(tmp_path):
    def flowlet(*arguments):
        command = [sys.executable, "-m", "flowlet", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr

    (tmp_path / "program.py").write_text(PROGRAM)
    flowlet("run", "program.py", "--state", "state", "--batch-size", "1")
    assert "step names may still hold" in flowlet("state", "compact", "state")
    assert flowlet("state", "compact", "state", "--flow", "program.py") == ""
    data = (tmp_path / "state" / "state.mdb").read_bytes()
    assert b"present name" in data and b"former name" not in data
