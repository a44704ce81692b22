import asyncio
import signal
import subprocess
import sys
from contextlib import closing

from flowlet.store import lmdb_file
from flowlet.store.addresses import MANIFEST
from flowlet.store.base import Changes
from flowlet.store.lmdb_file import bytes_in_use
from flowlet.store.lmdb_store import LmdbStore

DIES_READING = """
import os, pathlib, signal, sys
from flowlet.store.image import open_image
with open_image(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_space_is_reused_after_a_reader_in_another_process_was_killed(tmp_path):
    store, changes = LmdbStore.open(tmp_path, b"{}"), Changes()
    changes.put(b"b", bytes(100_000))
    assert subprocess.run([sys.executable, "-c", DIES_READING, tmp_path], check=False).returncode == -signal.SIGKILL
    for _ in range(30):
        await store.write(changes)
    assert bytes_in_use(store._env) < 10 * changes.bytes_put
    store.close()


async def test_a_small_map_grows_only_when_no_savepoint_is_reading_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_file, "_MAP_SIZES", (1 << 20, 1 << 20))
    with closing(LmdbStore.open(tmp_path, b"first")) as store:
        changes = Changes()
        changes.put(b"large", bytes(3 << 20))
        with closing(store.image()) as image:
            writing = asyncio.create_task(store.write(changes))
            await asyncio.wait([writing], timeout=0.1)
            assert image.require(MANIFEST) == b"first"
        await writing
        assert store.get_many([b"large"]) == [bytes(3 << 20)]


def test_closed_images_that_are_still_referred_to_leave_room_for_readers(tmp_path):
    """As they are by the tracebacks of a long outage's uploads."""
    with closing(LmdbStore.open(tmp_path, b"first")) as store:
        kept = []
        for _ in range(300):
            with closing(store.image()) as image:
                kept.append((image, entries := image.scan()))
                next(entries)
        assert store.get(b"m") == b"first"
