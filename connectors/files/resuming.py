"""Fits stored positions to the files that a source finds at its start."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from flowlet import ConnectorError

from .compression import compression_of, why_unreadable
from .division import ONCE_ALONE, files_in
from .line_file import LineFile, Position, Reading, notes_in
from .listing import Identity, Listing, identity_of, look_at, own_names, target_of
from .pattern import Pattern, require_lines

if TYPE_CHECKING:
    from .objects import Objects

# A file at a position, and its own name.
Placed = tuple[str, LineFile]


def is_void(split: str, position: Position) -> bool:
    """Release 0.1 read archives, and all compressed files but gzip, as text. Such a position counts no records."""
    notes = notes_in(position)
    name = notes.get("name", split)
    return bool(why_unreadable(name) or (compression_of(name) and not notes.get("kind", (False,))[0]))


class Resumption:
    """The files of a source without `follow`: each once, under its own name, at the furthest that it was read to.

    A position whose name has gone, or is a link that points elsewhere by now, stays with the file that it was in.
    Workers divide the files by their own names, and refuse a file whose own name could pass from one to another.
    """

    def __init__(
        self, pattern: Pattern, positions: Mapping[str, Position], reading: Reading, owns: Callable[[str], bool]
    ) -> None:
        self._owns = owns
        self._pattern = pattern
        self._reading = reading
        listing = pattern.matches()
        if not listing and not positions:
            raise pattern.nothing_found()
        self._own_names = own_names(pattern.root, listing)
        self.files = {name: self._file(name, None) for name in self._own_names.values()}
        self.moved: list[str] = []
        """The splits whose position belongs under another name."""
        positions = files_in(positions)
        stored = look_at(pattern.root, (split for split in positions if split not in listing)) | listing
        for split, position in positions.items():
            if owns(split):
                self._place(split, position, stored)
            else:
                self._leave(split, position, stored)
        for name, status in listing.items():
            if name not in self.files:
                own_name = self._own_names[identity_of(status)]
                self.files[own_name].notes["identity"] = identity_of(status)
                # A link to a name that counts never takes that name's place.
                if owns(name) != owns(own_name) and target_of(pattern.root, name) != own_name:
                    raise self._shared(name, own_name, "give a pattern that matches only one of them")
        self.files = {name: file for name, file in self.files.items() if owns(name)}

    def _leave(self, split: str, position: Position, listing: Listing) -> None:
        """Another worker's position is stale, so its file is not checked, and no file of this worker's goes by it."""
        noted = notes_in(position).get("identity")
        for identity in filter(None, (noted, identity_of(listing[split]) if split in listing else None)):
            name = self._own_names.get(identity)
            if name is not None and self._owns(name) and self._if_it_fits(name, position):
                raise self._shared(split, name, ONCE_ALONE)

    def _shared(self, first: str, second: str, fix: str) -> ConnectorError:
        names = f"{first} and {second} in {self._pattern.root}"
        return ConnectorError(f"{names} are one file, which two workers might read: {fix}")

    def _place(self, split: str, position: Position, listing: Listing) -> None:
        (offset, _, _, finished), notes = position[:4], notes_in(position)
        if notes.get("name", split) != split:
            raise ConnectorError(f"{split} was rotated while it was followed: keep follow=True, or use drop_state")
        named = self._own_names.get(identity_of(listing[split])) if split in listing else None
        placed = self._elsewhere(named, notes.get("identity"), position)
        if placed is None and named is not None:
            placed = self._at_its_name(split, named, position)
        if placed is None:
            if not finished:
                raise missing(self._pattern.path, split, offset)
            return
        name, found = placed
        if not self._owns(name):
            raise self._shared(split, name, ONCE_ALONE)
        if (found.offset, found.finished) >= (self.files[name].offset, self.files[name].finished):
            self.files[name] = found
        if name != split:
            self.moved.append(split)

    def _elsewhere(self, named: str | None, identity: Identity | None, position: Position) -> Placed | None:
        """Only a file that had several names, or was followed, has its identity in its position."""
        name = None if identity is None else self._own_names.get(identity)
        return None if name is None or name == named else self._if_it_fits(name, position)

    def _at_its_name(self, split: str, name: str, position: Position) -> Placed:
        try:
            (file := self._file(name, position)).check()
        except ConnectorError:
            if target_of(self._pattern.root, split) is None:
                raise
            fitting = [placed for other in self.files if (placed := self._if_it_fits(other, position))]
            if len(fitting) != 1:
                raise
            return fitting[0]
        return name, file

    def _if_it_fits(self, name: str, position: Position) -> Placed | None:
        with suppress(ConnectorError):
            (file := self._file(name, position)).check()
            return name, file
        return None

    def _file(self, name: str, position: Position | None) -> LineFile:
        return LineFile(self._pattern.root / name, position, self._reading)


def resume_objects(
    objects: "Objects", positions: Mapping[str, Position], reading: Reading, owns: Callable[[str], bool]
) -> tuple[dict[str, LineFile], list[str]]:
    """An object has one name. Returns this worker's files, and the parts of the pattern that match nothing."""
    listed = objects.files()
    require_lines(objects.root, listed)
    if not listed and not positions:
        raise objects.nothing_found()
    files = {name: LineFile(each.path, positions.get(name), reading) for name, each in listed.items() if owns(name)}
    for name, file in files.items():
        file.size = listed[name].size
    for split, position in files_in(positions).items():
        if split in files:
            files[split].check()
        elif owns(split) and not position[3]:
            raise missing(objects.url, split, position[0])
    return files, objects.unmatched(listed)


def missing(path: object, split: str, offset: int) -> ConnectorError:
    return ConnectorError(
        f"{split} was read up to byte {offset} and is no longer found by {path}. "
        "Put it back, or start over with drop_state for this source"
    )
