import signal
import subprocess
import sys

from flowlet.state.changes import Changes
from flowlet.state.lmdb_file import bytes_in_use
from flowlet.state.store import Store

DIES_READING = """
import os, pathlib, signal, sys
from flowlet.state.image import open_image
with open_image(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_space_is_reused_after_a_reader_in_another_process_was_killed(tmp_path):
    store, changes = Store.open(tmp_path, b"{}"), Changes()
    changes.put(b"b", bytes(100_000))
    assert subprocess.run([sys.executable, "-c", DIES_READING, tmp_path], check=False).returncode == -signal.SIGKILL
    for _ in range(30):
        await store.write(changes)
    assert bytes_in_use(store._env) < 10 * changes.bytes_put
    store.close()
