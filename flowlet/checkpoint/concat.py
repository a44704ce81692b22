"""Follows a source into a Concat or out of one. The names of a Concat's splits are part of the stored format."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from flowlet.core.source import Source
from flowlet.store.base import Store
from flowlet.store.image import StoreImage

from .manifest import StoredStep, positions_in

CONCAT = "Concat"

_FIRST, _THEN, _SEAM, _KINDS = "first/", "then/", "seam", "kinds"
# For the splits of a half that is over, whose last records may still be queued.
_PAST = "past/"


class LeftBehind(Exception):
    """A half that has not been read to its end has no place any more."""


class Unclear(Exception):
    """The stored position could be that of either half."""


@dataclass
class Move:
    """Where the splits of a source lie now."""

    # What the names of its splits began with, and what they now begin with, for each source that goes on.
    prefixes: dict[str, str] = field(default_factory=dict)
    # The positions that the Concats keep for themselves.
    notes: dict[str, Any] = field(default_factory=dict)
    # Whether there is a new half to read, and whether its records may be behind the watermark.
    adds: bool = False
    starts_over: bool = False
    whither: str = ""

    def __or__(self, other: "Move") -> "Move":
        return Move(
            self.prefixes | other.prefixes,
            self.notes | other.notes,
            self.adds or other.adds,
            self.starts_over or other.starts_over,
            self.whither or other.whither,
        )

    def split(self, name: str) -> str:
        for old, new in self.prefixes.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return _PAST + name

    def positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        going_on = tuple(self.prefixes)
        return {self.split(name): each for name, each in stored.items() if name.startswith(going_on)} | self.notes


def has_halves(stored: StoredStep, source: Source[Any]) -> bool:
    return stored["kind"] == "source" and (stored["definition"]["connector"] == CONCAT or _is_concat(source))


def find_move(step: str, stored: StoredStep, store: Store | StoreImage, source: Source[Any]) -> Move | None:
    """None if no source has changed its place, or if a plain one is not in `source`. Raises why there is no way."""
    kind = stored["definition"]["connector"]
    if not stored["subtasks"]:  # Another worker reads it, and decides.
        return None if kind == type(source).__name__ else Move(starts_over=True, whither="in another worker")
    positions = dict(positions_in(store, step, stored)) if kind == CONCAT else {}
    move = _Search(positions, stored["ended"]).find(kind, "", source, "")
    return move if move is not None and move.whither else None


def cannot_go_back(source: Source[Any], positions: Mapping[str, Any], prefix: str = "") -> Source[Any] | None:
    """The first part of it that would have to give records again, and cannot. A half not yet begun has given none."""
    if not _is_concat(source):
        return None if source.rewindable else source
    first, then = source.inner_sources
    begun = prefix + _SEAM in positions or any(_own(name, prefix + _THEN) for name in positions)
    unable = cannot_go_back(first, positions, prefix + _FIRST)
    return cannot_go_back(then, positions, prefix + _THEN) if unable is None and begun else unable


@dataclass
class _Search:
    positions: Mapping[str, Any]
    ended: bool

    def find(self, kind: str, old: str, source: Source[Any], new: str) -> Move | None:
        """Fits the stored source of this class, whose splits begin with `old`, to one whose splits begin with `new`."""
        if kind != CONCAT and kind == type(source).__name__:
            return Move({old: new})
        if kind == CONCAT and old + _KINDS not in self.positions:
            return Move() if _is_concat(source) else None  # It has never been opened.
        ways = [self._half_by_half] * (kind == CONCAT) + [self._wrapped] if _is_concat(source) else []
        obstacle = None
        for way in ways + [self._unwrapped] * (kind == CONCAT):
            try:
                if move := way(kind, old, source, new):
                    return move
            except LeftBehind as error:
                obstacle = obstacle or error
        if obstacle is not None:
            raise obstacle
        return None

    def _half_by_half(self, kind: str, old: str, source: Source[Any], new: str) -> Move | None:
        past_seam = old + _SEAM in self.positions
        move = Move(notes={new + _KINDS: _kinds(source)} | ({new + _SEAM: True} if past_seam else {}))
        for prefix, half in list(_halves(source))[past_seam:]:
            was, found = self.positions[old + _KINDS][prefix], None
            has_position = any(name.startswith(old + prefix) for name in self.positions)
            with nullcontext() if has_position else suppress(Unclear):
                found = self.find(was, old + prefix, half, new + prefix)
            if found is None and has_position:
                if self.ended:
                    return None  # It is not opened again.
                raise LeftBehind(
                    f"its Concat's `{prefix[:-1]}` has changed from {was} to {type(half).__name__}. Change it back"
                )
            move |= found or Move()
        return move

    def _wrapped(self, kind: str, old: str, source: Source[Any], new: str) -> Move | None:
        found = {}
        for prefix, half in _halves(source):
            if getattr(source, "resumes", None) in (None, prefix[:-1]):
                try:
                    found[prefix] = self.find(kind, old, half, new + prefix)
                except LeftBehind:
                    continue
        fitting = [(prefix, move) for prefix, move in found.items() if move is not None]
        if len(fitting) > 1:
            raise Unclear(
                "either half of its new Concat could go on from that. Say which, with resumes='first' or resumes='then'"
            )
        for prefix, move in fitting:
            whither = f"as `{prefix[:-1]}` of a Concat"
            return Move({}, {new + _KINDS: _kinds(source)}, True, self.ended or prefix == _THEN, whither) | move
        return None

    def _unwrapped(self, kind: str, old: str, source: Source[Any], new: str) -> Move | None:
        kinds = self.positions[old + _KINDS]
        if old + _SEAM not in self.positions:
            raise LeftBehind(
                f"its Concat has not passed the seam, so its {kinds[_FIRST]} is not read to the end. "
                "Keep the Concat until the job has gone on to `then`"
            )
        move = self.find(kinds[_THEN], old + _THEN, source, new)
        return move and Move(whither="out of its Concat") | move


def _is_concat(source: Source[Any]) -> bool:
    return type(source).__name__ == CONCAT and len(source.inner_sources) == 2


def _halves(source: Source[Any]) -> Iterator[tuple[str, Source[Any]]]:
    return zip((_FIRST, _THEN), source.inner_sources)


def _kinds(source: Source[Any]) -> dict[str, str]:
    return {prefix: type(half).__name__ for prefix, half in _halves(source)}


def _own(name: str, prefix: str) -> bool:
    """Whether it is a position of that half's, and more than a note of a Concat in it."""
    return name.startswith(prefix) and name.rpartition("/")[2] != _KINDS
