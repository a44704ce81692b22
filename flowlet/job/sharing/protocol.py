"""What the two sides of a shared job's socket agree on, and where that socket is."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flowlet.core.peer import Unreachable

# During a deploy the two sides run different code. Raise it with any change to a call or to what one carries, figures
# included. The call `hello` and the version that it returns never change.
VERSION = 1

FOLDER = "shared"
SOCKET = "socket"
_LONGEST_PATH = 100


class Moved(Unreachable):
    """The job has left that process, or is leaving it. The call has had no effect, so the next one can have it."""


@contextmanager
def socket_path(directory: Path) -> Iterator[str]:
    """A socket's path must be short, and a state directory's need not be. A link makes up for that."""
    if len(os.fsencode(path := directory / FOLDER / SOCKET)) <= _LONGEST_PATH:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(prefix="flowlet-", dir="/tmp") as short:
        os.symlink(directory / FOLDER, link := os.path.join(short, FOLDER))
        yield os.path.join(link, SOCKET)
