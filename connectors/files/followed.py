"""One followed file, whose split keeps its name however the file is renamed, copied or compressed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from flowlet import ConnectorError

from .heads import head_of
from .line_file import HEAD_BYTES, START, LineFile, Position, Reading, notes_in
from .listing import identity_of


class Followed:
    """What is known of the file is in its position's notes. A position from a run without `follow` has none."""

    def __init__(self, root: Path, split: str, position: Position | None, reading: Reading, since_ns: int) -> None:
        self._root = root
        notes: dict[str, Any] = {"name": split, "origin": split, "since_ns": since_ns}
        notes |= {"identity": (0, 0), "head": b"", "size": 0} | notes_in(position)
        if "link" in notes and notes["link"][0] != os.path.abspath(root / notes["origin"]):  # The folder has moved.
            del notes["link"]
        self.file = LineFile(root / notes["name"], (*(position or START)[:4], notes), reading)
        if position is not None and "link" not in notes and self.name == self.origin:  # Release 0.1 noted none.
            _note_link(self.file)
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
        """Release 0.1 counted a hole as part of it."""
        return bytes(self.file.notes["head"]).lstrip(b"\0")

    @property
    def target(self) -> str | None:
        """The real path that it was written under, if it was reached through a symbolic link."""
        return str(self.file.notes["link"][1]) if "link" in self.file.notes else None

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
        head = head_of(file)
        if not head.lstrip(b"\0").startswith(self.head):
            return False
        try:
            file.check()
        except (ConnectorError, FileNotFoundError):
            return False
        self._settle(file, name, status, head)
        return True

    def was_read_past(self, name: str, status: os.stat_result) -> bool:
        """Whether that is a copy made before the last lines that were read, which the truncation then removed."""
        copy = LineFile(self._root / name, None, self.file.reading)
        head = head_of(copy)
        # Its first line alone may be a header, which shows nothing.
        if b"\n" not in head[:-1] or not self.head.startswith(head) or copy.compression:
            return False
        with suppress(ConnectorError, FileNotFoundError):
            copy.skip_to_end()
        if not 0 < copy.offset < self.file.offset:
            return False
        copy.notes, copy.identity = self.file.notes, identity_of(status)
        self._settle(copy, name, status, head)
        return True

    def was_repaired(self, status: os.stat_result) -> bool:
        """Whether the file under its name differs only in what has not been read."""
        self.file.notes["head"] = self.file.notes["head"][: self.file.offset]
        return self.goes_on_in(self.name, status)

    def was_left_behind(self) -> bool:
        """Whether another file under its name shows no loss: a link points elsewhere, or all that is cut was read."""
        if self.target not in (None, os.path.realpath(str(self.file.path))):
            return True
        now = LineFile(self.file.path, None, self.file.reading)
        with suppress(ConnectorError, FileNotFoundError):
            now.read(1)
        return now.hole == self.file.hole + self.file.offset

    def may_be_copied_to(self, other: "Followed") -> bool:
        """For one that begins alike. It reads this file anew, which may have grown or been truncated meanwhile."""
        now = LineFile(self.file.path, None, self.file.reading)
        now.identity = self.file.identity
        try:
            head = now.read(HEAD_BYTES)[1]
        except (ConnectorError, FileNotFoundError):
            return True
        fits = other.file.compression is not None or other.size <= now.size
        return not head.startswith(self.head) or (fits and head.startswith(other.head))

    def look_again(self) -> None:
        self._seen = ()

    def _settle(self, file: LineFile, name: str, status: os.stat_result, head: bytes) -> None:
        if name == self.origin and self._seen[:2] != (name, identity_of(status)):
            _note_link(file)
        file.notes.update(name=name, identity=identity_of(status), head=head, size=status.st_size)
        self.file, self.changed = file, True
        self._seen = (name, identity_of(status), status.st_size, status.st_mtime_ns)


def _note_link(file: LineFile) -> None:
    given, real = os.path.abspath(str(file.path)), os.path.realpath(str(file.path))
    with suppress(OSError):
        if file.identity not in (None, identity_of(os.stat(real))):  # The link has just been pointed elsewhere.
            return
    file.notes.pop("link", None)
    if given != real:
        file.notes["link"] = (given, real)
