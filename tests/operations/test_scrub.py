"""Damage to LMDB's own pages, which no checksum covers."""

import asyncio
import mmap
import shutil
import struct
from contextlib import closing
from itertools import product
from random import Random

import pytest

from flowlet import Checkpoints, Job, StateError
from flowlet.connectors.memory import ListSink
from flowlet.core.clock import Clock
from flowlet.store import lmdb_store
from flowlet.store.addresses import Span
from flowlet.store.base import Changes
from flowlet.store.copies import write_copy
from flowlet.store.image import open_image
from flowlet.store.lmdb_store import LmdbStore
from tests.checkpoints.parts import at_rest, finish, job_in, numbered
from tests.helpers import Scripted

KEYS = list(range(400))
BRANCH, LEAF = 1, 2


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(lmdb_store, "_MOST_ENTRIES_AT_START", 0)


@pytest.fixture
async def data(tmp_path):
    """A store without free pages, in which each key has been seen once and lies on disk."""
    source = Scripted()
    source.add(*KEYS)
    async with job_in(tmp_path / "first", numbered(source, ListSink()), cache_bytes=1) as job:
        await at_rest(job)
    await job.savepoint(tmp_path / "saved")
    return (tmp_path / "saved" / "state.mdb").read_bytes()


def pages(data, kind):
    return [start for start in range(2 * mmap.PAGESIZE, len(data), mmap.PAGESIZE) if data[start + 10] == kind]


def job_on(directory, data, flipped, bit, *, more=()):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (directory / "state.mdb").write_bytes(data[:flipped] + bytes([data[flipped] ^ bit]) + data[flipped + 1 :])
    source, sink = Scripted(), ListSink()
    source.add(*KEYS)
    if more:
        source.add(*more)
        source.end()
    return job_in(directory, numbered(source, sink), batch_size=400, capacity=800), sink


def hiding_entries(data):
    """The byte and bit that lower the count of entries of a page in the middle."""
    count = pages(data, LEAF)[2] + 12
    return count, next(bit for bit in (2, 4, 8, 16, 32, 64, 128) if data[count] & bit)


async def test_a_flipped_bit_in_a_page_of_a_small_store_is_an_error_or_changes_nothing(tmp_path, data):
    random, refused = Random(1), 0
    heads = [page + offset for page in pages(data, LEAF) + pages(data, BRANCH) for offset in range(10, 24)]
    separators = range(pages(data, BRANCH)[0] + mmap.PAGESIZE - 150, pages(data, BRANCH)[0] + mmap.PAGESIZE)
    flips = [(place, 1 << random.randrange(8)) for place in random.sample(heads, 40) + random.sample(separators, 40)]
    for flip in [hiding_entries(data), *flips]:
        job, sink = job_on(tmp_path / "state", data, *flip, more=KEYS)
        try:
            await finish(job)
        except StateError as error:
            assert "damaged" in str(error) or "cannot read" in str(error)
            assert sink.items == []
            refused += 1
        else:
            assert sink.items == [(key, 2) for key in KEYS]
    assert refused > 60


@pytest.mark.parametrize("as_savepoint", [False, True])
async def test_a_damaged_root_is_found_before_lmdb_reads_it(tmp_path, data, as_savepoint):
    for offset, bit in [(10, 1), (12, 16), (13, 128), (17, 64)]:
        job, _ = job_on(tmp_path / "state", data, pages(data, BRANCH)[0] + offset, bit)
        if as_savepoint:
            checkpoints = Checkpoints(tmp_path / "fresh")
            job = Job(numbered(Scripted(), ListSink()), checkpoints=checkpoints, from_savepoint=tmp_path / "state")
        with pytest.raises(StateError, match=r"state/state\.mdb is damaged"):
            await finish(job)


async def test_a_large_store_is_checked_while_the_job_runs(tmp_path, data, large):
    job, _ = job_on(tmp_path / "state", data, *hiding_entries(data))
    with pytest.raises(StateError, match="should hold"):
        await finish(job)


async def test_a_search_that_a_damaged_branch_sends_astray_is_no_absent_entry(tmp_path, data):
    branch = pages(data, BRANCH)[0]
    node = branch + struct.unpack_from("H", data, branch + 16 + 2 * 2)[0]
    with open_image(tmp_path / "saved") as image:
        wanted = [address for address, _ in image.scan()]
    job_on(tmp_path / "state", data, node + 8 + 18, 4)  # The key group of the third page's first address.
    with closing(LmdbStore(tmp_path / "state" / "state.mdb")) as store, pytest.raises(StateError, match="astray"):
        store.get_many(wanted)


async def test_every_entry_of_a_store_that_passes_the_scrub_can_be_found(tmp_path, data):
    branch, passed = pages(data, BRANCH)[0], 0
    node = branch + struct.unpack_from("H", data, branch + 16 + 2 * 2)[0]
    with open_image(tmp_path / "saved") as image:
        entries = dict(image.scan())
    for offset, bit in product(range(18, 21), (1, 2, 4, 8, 16, 32, 64, 128)):
        job_on(tmp_path / "state", data, node + 8 + offset, bit)
        try:
            store = LmdbStore.open(tmp_path / "state", b"")
        except StateError:
            continue
        with closing(store):
            assert [store.get_many([address])[0] for address in entries] == list(entries.values())
        passed += 1
    assert passed < 20


async def test_a_copy_does_not_make_hidden_entries_vanish(tmp_path, data):
    job_on(tmp_path / "state", data, *hiding_entries(data))
    with open_image(tmp_path / "state") as image, pytest.raises(StateError, match="should hold"):
        write_copy(image, Changes(), tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


class Hurried(Clock):
    """Each quantum is over after a few entries."""

    def __init__(self):
        self.now = 0

    def stopwatch(self):
        self.now += 0.0003
        return self.now

    async def sleep(self, seconds):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(3))
async def test_writes_on_both_sides_of_the_scrub_are_no_damage(tmp_path, large, seed):
    random, writes = Random(seed), 0

    def some_changes(count):
        changes = Changes()
        start = random.randrange(1, 250)
        changes.clear(Span(bytes([start]), bytes([start + 4])))
        for _ in range(count):
            address = bytes([random.randrange(1, 250), random.randrange(2)])
            changes.put(address, b"value") if random.random() < 0.6 else changes.delete(address)
        return changes

    with closing(LmdbStore.open(tmp_path, b"{}")) as store:
        await store.write(some_changes(200))
        scrubbing = asyncio.create_task(store.scrub(Hurried()))
        while not scrubbing.done():
            await store.write(some_changes(20))
            writes += 1
        await scrubbing
    assert writes > 10
