"""Which of a job's workers follows a file.

Workers see renames at different moments, or not at all, so no name can decide that. A file's first line decides,
since it stays the same however the file is renamed, linked, copied or compressed.
"""

import time
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from typing import Any
from zlib import crc32

from flowlet import ConnectorError, SourceContext

from ..workers import owns
from .line_file import HEAD_BYTES, START, Position, notes_in

# No file's split begins like this.
_NO_FILE = "//"
# Stored under a name that the worker owns, so that it outlives a change in the number of workers. A name is made to
# fit by adding #2, #3 and so on, as is that of a followed file. The position is START with the notes `since_ns`,
# `origins` (a set of names) and `outdated` (a set of `(split, offset, lines, fingerprint, identity)`).
_CARRIED = "//carried"
# Stored under a name that the worker does not own, so that it does not. The position is START with the note `owners`,
# which says whether this worker reads a mark, for each mark in the positions at the last division.
_OWNERS = "//owners"
# Stored by each worker of a source without `follow`. The position is START.
_BY_NAME = "//by name"
# A first line falls into one of these, and so a worker can tell that it owns every first line.
_LOTS = [f"//lot {number}" for number in range(360)]
_MOST_NUMBERS = 100_000

ONCE_ALONE = "start the job once with one worker"


def is_alone(context: SourceContext) -> bool:
    return all(owns(context, split) for split in chain(_LOTS, context.positions))


def files_in(positions: Mapping[str, Position]) -> dict[str, Position]:
    return {split: position for split, position in positions.items() if not split.startswith(_NO_FILE)}


def followed_since(positions: Mapping[str, Position]) -> int:
    began = (notes_in(position).get("since_ns") for position in positions.values())
    return min(filter(None, began), default=time.time_ns())


def refuse_if_followed_by_several(context: SourceContext) -> None:
    if _notes_under(_CARRIED, context.positions):
        raise ConnectorError("the files were followed by several workers: keep follow=True, or use drop_state")


def divide_by_name(context: SourceContext) -> None:
    """For a source without `follow`. A worker that has read no file must not seem to be at its first start."""
    if not is_alone(context):
        context.set_position(_BY_NAME, START)


def was_divided(context: SourceContext) -> bool:
    return any(split.startswith(_NO_FILE) for split in context.positions)


class Division:
    """One worker's part of the followed files. A file's mark is the checksum of its first `lines` lines.

    The owner of a mark is fixed until the number of workers changes. Every worker then sees the same positions, and
    gives each mark in them to the owner of the first split that has it. Any other mark goes by its lot.
    A worker stores its files under splits that it owns, so the next change takes each position from its reader.
    """

    def __init__(self, context: SourceContext, lines: int) -> None:
        self._context = context
        self.lines = lines
        self.alone = is_alone(context)
        stored = dict(context.positions)
        carried = _notes_under(_CARRIED, stored)
        self.since_ns = followed_since(stored)
        self.origins: set[str] = {name for each in carried for name in each["origins"]}
        """The names that other workers' files were written under, whose next generation may be this worker's."""
        # The positions that some worker has taken over under another split.
        self._outdated: set[tuple[Any, ...]] = {entry for each in carried for entry in each["outdated"]}
        self._reserved = {entry[0] for entry in self._outdated}
        self._owners: dict[int, bool] = {}
        self._saved_origins: set[str] | None = None
        self.positions = self._worth_keeping(files_in(stored))
        """Those of this worker's files."""
        kept = self.positions if self.alone else self._divide(stored)
        for split in stored.keys() - kept.keys():
            context.forget_split(split)
        for split, position in kept.items():
            if stored.get(split) != position:
                context.set_position(split, position)

    def mark_of(self, head: bytes, ended: bool) -> int | None:
        """None while the file could still come to begin with other lines."""
        lines = head.splitlines(keepends=True)[: self.lines]
        whole = len(lines) == self.lines and lines[-1].endswith((b"\n", b"\r"))
        if whole or len(head) >= HEAD_BYTES or (ended and head):
            return crc32(b"\n".join(line.rstrip(b"\r\n") for line in lines))
        return None

    def reads(self, mark: int) -> bool:
        return self._owners[mark] if mark in self._owners else owns(self._context, _LOTS[mark % len(_LOTS)])

    def splits_for(self, name: str) -> Iterator[str]:
        return (split for split in self._numbered(name, owned=True) if split not in self._reserved)

    def save(self) -> None:
        if not self.alone and self.origins != self._saved_origins:
            self._saved_origins = self.origins
            notes = {"since_ns": self.since_ns, "origins": self.origins, "outdated": self._outdated}
            self._context.set_position(next(self._numbered(_CARRIED, owned=True)), (*START, notes))

    def _worth_keeping(self, files: dict[str, Position]) -> dict[str, Position]:
        """A file that has no mark and has given no record is found anew, by whoever turns out to own it."""
        kept = {}
        for split, position in files.items():
            notes = notes_in(position)
            self.origins.add(notes.get("origin", split))
            gave_records = position[1] >= (1 if "hole" in notes else self.lines)
            if (gave_records or self._mark_in(position) is not None) and _entry(split, position) not in self._outdated:
                kept[split] = position
        return kept

    def _divide(self, stored: dict[str, Position]) -> dict[str, Position]:
        """Leaves only this worker's files in `positions`, and returns all that it has to store."""
        files, self.positions = self.positions, {}
        marks = {split: mark for split in files if (mark := self._mark_in(files[split])) is not None}
        if len(marks) < len(files) or _BY_NAME in stored:
            raise ConnectorError(
                "the stored positions do not say how each file begins, as after a run without follow, so the files "
                f"cannot be divided: {ONCE_ALONE}"
            )
        if earlier := _notes_under(_OWNERS, stored):
            self._owners = earlier[0]["owners"]
        else:
            self._owners = {marks[split]: owns(self._context, split) for split in sorted(marks, reverse=True)}
            self._outdated &= {_entry(split, position) for split, position in stored.items()}
        # Even one that another worker reads: nothing tells whether that worker has stored it yet.
        kept = {split: position for split, position in files.items() if owns(self._context, split)}
        self._reserved |= {split for split in kept if not self.reads(marks[split])}
        for split, position in files.items():
            if not self.reads(marks[split]):
                continue
            if split not in kept:
                self._outdated.add(_entry(split, position))
                split = next(each for each in self.splits_for(notes_in(position)["origin"]) if each not in kept)
            kept[split] = self.positions[split] = position
        return kept | {next(self._numbered(_OWNERS, owned=False)): (*START, {"owners": self._owners})}

    def _mark_in(self, position: Position) -> int | None:
        return self.mark_of(notes_in(position).get("head", b"").lstrip(b"\0"), position[3])

    def _numbered(self, name: str, *, owned: bool) -> Iterator[str]:
        yield from (split for split in islice(numbered(name), _MOST_NUMBERS) if owns(self._context, split) == owned)
        raise ConnectorError(f"this worker owns {'none' if owned else 'all'} of {name}, {name}#2 and so on")


def numbered(name: str) -> Iterator[str]:
    return (f"{name}#{number}" if number > 1 else name for number in count(1))


def _notes_under(prefix: str, positions: Mapping[str, Position]) -> list[dict[str, Any]]:
    return [position[4] for split, position in positions.items() if split.startswith(prefix)]


def _entry(split: str, position: Position) -> tuple[Any, ...]:
    """More than the split, whose name may be given to another file later."""
    return split, *position[:3], notes_in(position).get("identity")
