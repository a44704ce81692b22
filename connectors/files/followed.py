"""One followed file, whose split keeps its name however the file is renamed, copied or compressed."""

import os
from contextlib import suppress
from pathlib import Path

from flowlet import ConnectorError

from .content import is_gzip
from .line_file import LineFile, Position, Reading, identity_of

_HEAD_BYTES = 512


def _read_head(path: Path, reading: Reading) -> bytes:
    """Empty if it cannot be read. The error is for the read that wants the records."""
    with suppress(ConnectorError, FileNotFoundError):
        return LineFile(path, None, reading).read(_HEAD_BYTES)[1]
    return b""


class Followed:
    """What is known of the file is in its position's notes. A position from a run without `follow` has none."""

    def __init__(self, root: Path, split: str, position: Position | None, reading: Reading, since_ns: int) -> None:
        self._root = root
        notes = {"name": split, "origin": split, "identity": (0, 0), "head": b"", "size": 0, "since_ns": since_ns}
        if position is not None and position[4:]:
            notes |= position[4]
        self.file = LineFile(root / str(notes["name"]), position, reading)
        self.file.notes |= notes
        self._seen: tuple[object, ...] = ()
        self.changed = True
        """Whether it is due to be read."""

    @property
    def name(self) -> str:
        return str(self.file.notes["name"])

    @property
    def origin(self) -> str:
        """The name under which it was written."""
        return str(self.file.notes["origin"])

    @property
    def head(self) -> bytes:
        return bytes(self.file.notes["head"])

    @property
    def size(self) -> int:
        return int(self.file.notes["size"])

    @property
    def was_empty(self) -> bool:
        return not self.file.offset and not self.head

    def goes_on_in(self, name: str, status: os.stat_result) -> bool:
        """Whether that file has what was read so far. If so, it is the one to read from now on."""
        if self._seen == (name, identity_of(status), status.st_size, status.st_mtime_ns):
            return True
        file, path = self.file, self._root / name
        if (file.path, file.identity) != (path, identity_of(status)):
            file = LineFile(path, file.position, file.reading)
            file.identity = identity_of(status)
        head = _read_head(path, file.reading)
        if not head.startswith(self.head):
            return False
        try:
            file.check()
        except (ConnectorError, FileNotFoundError):
            return False
        self._settle(file, name, status, head)
        return True

    def was_read_past(self, name: str, status: os.stat_result) -> bool:
        """Whether that is a copy made before the last lines that were read, which the truncation then removed."""
        path, reading = self._root / name, self.file.reading
        head = _read_head(path, reading)
        # Its first line alone may be a header, which shows nothing.
        if b"\n" not in head[:-1] or not self.head.startswith(head) or is_gzip(path):
            return False
        copy = LineFile(path, None, reading)
        with suppress(ConnectorError, FileNotFoundError):
            copy.skip_to_end()
        if not 0 < copy.offset < self.file.offset:
            return False
        copy.notes, copy.identity = self.file.notes, identity_of(status)
        self._settle(copy, name, status, head)
        return True

    def was_repaired(self, status: os.stat_result) -> bool:
        """Whether the file under its name differs only in what has not been read."""
        self.file.notes["head"] = self.head[: self.file.offset]
        return self.goes_on_in(self.name, status)

    def may_be_copied_to(self, other: "Followed") -> bool:
        """It reads this file anew, which may have grown or been truncated since the other was found."""
        if not self.head.startswith(other.head) and not other.head.startswith(self.head):
            return False
        now = LineFile(self.file.path, None, self.file.reading)
        now.identity = self.file.identity
        try:
            head = now.read(_HEAD_BYTES)[1]
        except (ConnectorError, FileNotFoundError):
            return True
        fits = is_gzip(other.file.path) or other.size <= now.size
        return not head.startswith(self.head) or (fits and head.startswith(other.head))

    def look_again(self) -> None:
        self._seen = ()

    def _settle(self, file: LineFile, name: str, status: os.stat_result, head: bytes) -> None:
        file.notes.update(name=name, identity=identity_of(status), head=head, size=status.st_size)
        self.file, self.changed = file, True
        self._seen = (name, identity_of(status), status.st_size, status.st_mtime_ns)
