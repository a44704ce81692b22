"""Wrote the archives in `stored/`, once. With names as arguments it writes only those."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from . import NAMES
from .archives import EXPECTED, ROOT, archive_of, pack, program_of

# A process of its own, to be killed. It runs in the folder that is stored.
CHILD = "import sys; sys.path[0] = sys.argv[1]; from tests.format_2.archives import leave; leave(*sys.argv[2:])"


def write(name, scratch):
    left, unstopped = scratch / "left", scratch / "unstopped"
    left.mkdir()
    unstopped.mkdir()
    child = subprocess.run([sys.executable, "-c", CHILD, ROOT, name, left], cwd=left, timeout=300)
    if child.returncode != -signal.SIGKILL:
        sys.exit(f"{name} was not killed, but ended with status {child.returncode}")
    lines = asyncio.run(program_of(name, unstopped).never_stop())
    (left / EXPECTED).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    pack(left, name)
    print(f"{name}: {len(lines):,} results, {archive_of(name).stat().st_size:,} bytes")


names = sys.argv[1:] or NAMES
if unknown := set(names) - set(NAMES):
    sys.exit(f"there is no fixture {min(unknown)!r}")
if existing := [name for name in names if archive_of(name).exists()]:
    sys.exit(f"refusing to overwrite {', '.join(existing)}: a stored fixture is never written anew")
for name in names:
    with TemporaryDirectory() as scratch:
        write(name, Path(scratch))
