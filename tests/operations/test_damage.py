import asyncio
import mmap
import os
import shutil
import subprocess
import sys

import orjson
import pytest
from click.testing import CliRunner

from flowlet import StateError
from flowlet.checkpoint.manifest import read_manifest
from flowlet.cli import main
from flowlet.connectors.memory import ListSink
from flowlet.store import addresses
from flowlet.store.base import Changes
from flowlet.store.copies import replace_store
from flowlet.store.image import open_image
from flowlet.store.lmdb_store import LmdbStore
from tests.checkpoints.parts import at_rest, finish, job_in, numbered
from tests.helpers import Scripted

KEYS = list(range(12))


def source_of(*chunks):
    source = Scripted()
    for records in chunks:
        source.add(*records)
    return source


async def saved(tmp_path, cache_bytes=1 << 20):
    """A compact store, in which every entry lies once. Each key has been seen once."""
    async with job_in(tmp_path / "first", numbered(source_of(KEYS), ListSink()), cache_bytes=cache_bytes) as job:
        await at_rest(job)
    await job.savepoint(tmp_path / "saved")
    return (tmp_path / "saved" / "state.mdb").read_bytes()


async def resume(directory, data):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (directory / "state.mdb").write_bytes(data)
    source, sink = source_of(KEYS, KEYS), ListSink()
    source.end()
    await finish(job_in(directory, numbered(source, sink, on_error="skip")))
    return sink.items


@pytest.mark.parametrize("cache_bytes", [1 << 20, 1])
async def test_a_flipped_bit_in_any_address_or_value_is_an_error_and_never_a_wrong_result(tmp_path, cache_bytes):
    data = await saved(tmp_path, cache_bytes)
    assert await resume(tmp_path / "state", data) == [(key, 2) for key in KEYS]
    with open_image(tmp_path / "saved") as image:
        entries = list(image.scan())
    places = []
    for address, value in entries[:3] + entries[-3:]:
        end = data.index(value) + len(value)
        places += [end - 1, end - len(value) - 1]
        if (start := data.find(address + data[end - len(value) - 4 : end])) >= 0:
            places += [start + offset for offset in (0, 4, 5, 9, 17, 18, len(address) - 1) if offset < len(address)]
    for number, place in enumerate(sorted(set(places))):
        damaged = bytearray(data)
        damaged[place] ^= 1 << number % 8
        with pytest.raises(StateError, match="damaged"):
            await resume(tmp_path / "state", damaged)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:100], "damaged|truncated"),
        (lambda data: data[:8192], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: bytes(len(data)), "damaged"),
    ],
)
async def test_a_store_that_is_emptied_or_cut_short_is_refused_and_left_alone(tmp_path, damage, message):
    data = damage(await saved(tmp_path))
    with pytest.raises(StateError, match=message):
        await resume(tmp_path / "state", data)
    assert (tmp_path / "state" / "state.mdb").read_bytes() == data


@pytest.mark.parametrize("page", [0, 1])
async def test_a_flipped_bit_in_a_transactions_number_does_not_bring_back_an_earlier_checkpoint(tmp_path, page):
    await saved(tmp_path)
    data = bytearray((tmp_path / "first" / "state.mdb").read_bytes())
    data[page * mmap.PAGESIZE + 145] ^= 1
    with pytest.raises(StateError, match="damaged"):
        await resume(tmp_path / "state", data)
    verified = await asyncio.to_thread(CliRunner().invoke, main, ["state", "verify", str(tmp_path / "state")])
    assert "damaged" in verified.output


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_directory_that_has_lost_its_store_does_not_start_afresh(tmp_path, compacted):
    await saved(tmp_path)
    if compacted:
        with open_image(tmp_path / "first") as image:
            replace_store(image, tmp_path / "first")
    (tmp_path / "first" / "state.mdb").unlink()
    with pytest.raises(StateError, match="has been removed"):
        await finish(job_in(tmp_path / "first", numbered(Scripted(), ListSink())))


async def test_a_newer_format_is_refused(tmp_path):
    await saved(tmp_path)
    store, changes = LmdbStore(tmp_path / "first" / "state.mdb"), Changes()
    changes.put(addresses.MANIFEST, orjson.dumps({"format": read_manifest(store)["format"] + 1}))
    await store.write(changes)
    store.close()
    with pytest.raises(StateError, match="upgrade flowlet"):
        await finish(job_in(tmp_path / "first", numbered(Scripted(), ListSink())))


READ_ONLY = """
import asyncio, os, sys, lmdb
from flowlet import Checkpoints, Flow, StateError
from flowlet.connectors.memory import IterableSource, ListSink
flow = Flow("test")
flow.source(IterableSource([])).sink(ListSink())
asyncio.run(flow.run(checkpoints=Checkpoints(sys.argv[1])))
for name in (*os.listdir(sys.argv[1]), ""):
    os.chmod(os.path.join(sys.argv[1], name), 0o555)
if os.getuid() == 0:  # Permissions do not hold for root.
    os.setuid(65534)
try:
    asyncio.run(flow.run(checkpoints=Checkpoints(sys.argv[1])))
except StateError as error:
    print(error)
"""


def test_a_read_only_directory_is_named(tmp_path):
    directory = tmp_path / "state"
    shown = subprocess.run([sys.executable, "-c", READ_ONLY, directory], capture_output=True, text=True, check=True)
    os.chmod(directory, 0o755)
    assert f"cannot use {directory}" in shown.stdout
    assert "Permission denied" in shown.stdout
