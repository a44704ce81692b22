"""Follows a source into a Concat or out of one. The names of a Concat's splits are part of the stored format."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from flowlet.core.source import Source
from flowlet.embedding.inbox import Inbox
from flowlet.state import codec
from flowlet.store import addresses
from flowlet.store.base import Store
from flowlet.store.image import StoreImage

from .manifest import StoredStep

CONCAT = "Concat"

_FIRST, _THEN, _SEAM, _KINDS = "first/", "then/", "seam", "kinds"
# For the splits of a half that is over, whose last records may still be queued.
_PAST = "past/"
_WHICH = "either half of its new Concat could go on from that. Say which, with resumes='first' or resumes='then'"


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
    # Whether there is a new half to read, and whether that comes before the stored position.
    adds: bool = False
    backfills: bool = False
    whither: str = ""

    def __or__(self, other: "Move") -> "Move":
        return Move(
            self.prefixes | other.prefixes,
            self.notes | other.notes,
            self.adds or other.adds,
            self.backfills or other.backfills,
            self.whither or other.whither,
        )

    def goes_on(self, name: str) -> bool:
        return name.startswith(tuple(self.prefixes))

    def split(self, name: str) -> str:
        for old, new in self.prefixes.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return _PAST + name

    def positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {self.split(name): each for name, each in stored.items() if self.goes_on(name)} | self.notes


def has_halves(stored: StoredStep, source: Source[Any]) -> bool:
    return stored["kind"] == "source" and (stored["definition"]["connector"] == CONCAT or _is_concat(source))


def concat_positions(store: Store | StoreImage, step: str, stored: StoredStep) -> dict[str, Any]:
    """Empty for any other step. One that no longer loads is left out, since the start may be about to give it up."""
    positions: dict[str, Any] = {}
    if stored["kind"] == "source" and stored["definition"]["connector"] == CONCAT and stored["has_position"]:
        for _, data in store.scan(addresses.span_of(addresses.step(stored["id"], addresses.POSITION))):
            with suppress(codec.UnloadableError):
                positions.update([codec.decode(data, step)])
    return positions


def find_move(stored: StoredStep, positions: Mapping[str, Any], source: Source[Any]) -> Move | None:
    """None if no source has changed its place, or if a plain one is not in `source`. Raises why there is no way."""
    move = _Search(positions, stored["ended"]).find(stored["definition"]["connector"], "", source, "")
    return move if move is not None and move.whither else None


def only_inboxes(source: Source[Any], move: Move | None) -> Move | None:
    """Where the splits of the inboxes in it lie now, if any of them goes on."""
    places = list(_inbox_prefixes(source, ""))
    prefixes = dict(zip(places, places)) if move is None else move.prefixes
    going_on = {old: new for old, new in prefixes.items() if new in places}
    return Move(going_on) if going_on else None


def had_an_inbox(kind: str, positions: Mapping[str, Any], prefix: str = "") -> bool:
    """Whether a stored source is one, or has one in it that has accepted records."""
    halves = positions.get(prefix + _KINDS, {}) if kind == CONCAT else {}
    begun = (half for half in halves if any(name.startswith(prefix + half) for name in positions))
    return kind == Inbox.__name__ or any(had_an_inbox(halves[half], positions, prefix + half) for half in begun)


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
            if past_seam and self._may_be_first(old, source, new):
                if found is None or _resumes(source) == "first":
                    return None
                raise Unclear(_WHICH)
            if past_seam and found is not None and found.backfills:
                raise Unclear(
                    "its Concat has passed the seam, and the backfill before its `then` may be the one that is over. "
                    "Take `then` out of its Concat in one start, and wrap it in the next"
                )
            if found is None and has_position:
                if self.ended:
                    return None  # It is not opened again.
                raise LeftBehind(
                    f"its Concat's `{prefix[:-1]}` has changed from {was} to {type(half).__name__}. Change it back"
                )
            move |= found or Move()
        return move

    def _may_be_first(self, old: str, source: Source[Any], new: str) -> bool:
        """After the seam `first` is not opened. But one of another class may be the very source that is being read."""
        first, resumes = source.inner_sources[0], _resumes(source)
        # Format 1 forgets its class after the seam.
        was = self.positions[old + _KINDS].get(_FIRST, None if resumes == "first" else type(first).__name__)
        with suppress(LeftBehind):
            return resumes != "then" and was != type(first).__name__ and bool(self.find(CONCAT, old, first, new))
        return False

    def _wrapped(self, kind: str, old: str, source: Source[Any], new: str) -> Move | None:
        found = {}
        for prefix, half in _halves(source):
            if _resumes(source) in (None, prefix[:-1]):
                try:
                    found[prefix] = self.find(kind, old, half, new + prefix)
                except LeftBehind:
                    continue
        fitting = [(prefix, move) for prefix, move in found.items() if move is not None]
        if len(fitting) > 1:
            raise Unclear(_WHICH)
        for prefix, move in fitting:
            whither = f"as `{prefix[:-1]}` of a Concat"
            return Move({}, {new + _KINDS: _kinds(source)}, True, prefix == _THEN, whither) | move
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


def _resumes(source: Source[Any]) -> str | None:
    return getattr(source, "resumes", None)


def _inbox_prefixes(source: Source[Any], prefix: str) -> Iterator[str]:
    if isinstance(source, Inbox):
        yield prefix
    for own, half in _halves(source):
        yield from _inbox_prefixes(half, prefix + own)


def _kinds(source: Source[Any]) -> dict[str, str]:
    return {prefix: type(half).__name__ for prefix, half in _halves(source)}


def _own(name: str, prefix: str) -> bool:
    """Whether it is a position of that half's, and more than a note of a Concat in it."""
    return name.startswith(prefix) and name.rpartition("/")[2] != _KINDS
