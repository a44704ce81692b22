"""A fixture's folder, to and from its archive."""

import asyncio
import os
import tarfile
from importlib import import_module
from io import BytesIO
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXPECTED = "expected.txt"
# They describe the process and the machine that ran the job.
_LEFT_OUT = ("lock", "pid", "state.mdb-lock")


def archive_of(name):
    return Path(__file__).parent / "stored" / f"{name}.tar.xz"


def program_of(name, folder, **options):
    return import_module(f"{__package__}.{name}").Program(folder, **options)


def leave(name, folder):
    program = program_of(name, Path(folder))
    asyncio.run(program.leave())


def pack(folder, name):
    """Without owners and times. It refuses what holds a path of this machine."""
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    for path, data in files.items():
        for local in (folder, ROOT):
            if os.fsencode(local) in data:
                raise ValueError(f"{path} holds the path {local}")
    archive_of(name).parent.mkdir(exist_ok=True)
    with tarfile.open(archive_of(name), "x:xz") as archive:
        for path, data in files.items():
            if path.name not in _LEFT_OUT:
                member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                member.size = len(data)
                archive.addfile(member, BytesIO(data))


def unpack(name, folder):
    """Returns the expected result. `extractall` would warn, or not, by the version of Python."""
    with tarfile.open(archive_of(name)) as archive:
        for member in archive:
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return (folder / EXPECTED).read_text(encoding="utf-8").splitlines()
