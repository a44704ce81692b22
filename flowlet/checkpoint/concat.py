"""Follows a source into a Concat or out of one. The names of a Concat's splits are part of the stored format.

However Concats are nested, they read their leaves in order. So leaves are matched, by class, and not the nesting.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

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

# A source and all that are in it, in order, by what the names of their splits begin with.
_Parts = dict[str, Source[Any]]


class Misfit(Exception):
    """A stored position has no place any more, or more than one."""


@dataclass
class Move:
    """Where the splits of a source lie now."""

    # What the names of its splits began with, and what they now begin with, for each source that goes on.
    prefixes: dict[str, str]
    # The positions that the Concats keep for themselves.
    notes: dict[str, Any] = field(default_factory=dict)
    # Whether there is a new half to read, and whether that comes before the stored position.
    adds: bool = False
    backfills: bool = False
    whither: str = ""

    def goes_on(self, name: str) -> bool:
        return name.startswith(tuple(self.prefixes))

    def split(self, name: str) -> str:
        for old, new in self.prefixes.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return _PAST + name

    def positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {self.split(name): each for name, each in stored.items() if self.goes_on(name)} | self.notes


class _Stored(NamedTuple):
    """A leaf, or a whole `first` that is over. Format 1 may have forgotten the class of that."""

    prefix: str
    kind: str | None
    has_position: bool = False
    over: bool = False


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
    """None if nothing has changed its place, or if `source` is another altogether. Raises why there is no way."""
    kind, parts = stored["definition"]["connector"], _parts(source)
    if kind == CONCAT and _KINDS not in positions:
        return None  # It has never been opened, or another worker reads it.
    old, leaves = list(_stored(kind, positions)), _leaves(parts)
    over = [each for each in old if each.over]
    current, *later = (each for each in old if not each.over)
    if all(_is_in_place(each, parts) for each in old):
        return None
    if later and len(leaves) == 1:
        raise Misfit(
            f"its Concat has not passed the seam, so its {current.kind} is not read to the end. "
            "Keep the Concat until the job has gone on to `then`"
        )
    going_on = [current, *(each for each in later if each.has_position)]
    places = _only_places(going_on, parts)
    # Halves that seem to have changed places have more likely been replaced.
    if places is None or (not over and leaves.index(places[0]) > max(0, len(leaves) - len(later) - 1)):
        if kind != CONCAT or len(leaves) == 1 or (stored["ended"] and current.prefix in parts):
            return None  # One that has ended is not opened again.
        places = _places_as_they_were(going_on, parts)
    before = leaves.index(places[0])
    if places[0] != current.prefix and 0 < len(over) < before and all(each.kind != CONCAT for each in over):
        raise Misfit(
            "its Concat has passed the seam, and now has more sources before that than are over. To read a new "
            "backfill, take `then` out of its Concat in one start, and wrap it in the next"
        )
    concats = {prefix: part for prefix, part in parts.items() if _is_concat(part)}
    notes: dict[str, Any] = {prefix + _KINDS: _kinds(part) for prefix, part in concats.items()}
    notes |= {prefix + _SEAM: True for prefix in concats if over and places[0].startswith(prefix + _THEN)}
    backfills = before > 0 and not over
    adds = backfills or len(leaves) - before - 1 > len(later)
    whither = f"as `{places[0][:-1]}` of a Concat" if places[0] else "out of its Concat"
    return Move({each.prefix: place for each, place in zip(going_on, places)}, notes, adds, backfills, whither)


def only_inboxes(source: Source[Any], move: Move | None) -> Move | None:
    """Where the splits of the inboxes in it lie now, if any of them goes on."""
    places = [prefix for prefix, part in _parts(source).items() if isinstance(part, Inbox)]
    prefixes = dict(zip(places, places)) if move is None else move.prefixes
    going_on = {old: new for old, new in prefixes.items() if new in places}
    return Move(going_on) if going_on else None


def had_an_inbox(kind: str, positions: Mapping[str, Any]) -> bool:
    """Whether a stored source is one, or has one in it that has accepted records."""
    kinds = [each.kind for each in _stored(kind, positions) if each.has_position]
    return Inbox.__name__ in (kind, *kinds)


def cannot_go_back(source: Source[Any], positions: Mapping[str, Any]) -> Source[Any] | None:
    """The first part of it that would have to give records again, and cannot. A half not yet begun has given none."""
    parts = _parts(source)
    ahead = tuple(prefix + _THEN for prefix in parts if prefix + _SEAM not in positions)
    over = tuple(prefix + _FIRST for prefix in parts if prefix + _SEAM in positions)
    for prefix in _leaves(parts):
        begun = prefix.startswith(over) or not prefix.startswith(ahead) or _has_position(prefix, positions)
        if begun and not parts[prefix].rewindable:
            return parts[prefix]
    return None


def _stored(kind: str, positions: Mapping[str, Any], prefix: str = "") -> Iterator[_Stored]:
    if kind != CONCAT or (kinds := positions.get(prefix + _KINDS)) is None:
        yield _Stored(prefix, kind, _has_position(prefix, positions))
        return
    if prefix + _SEAM in positions:
        yield _Stored(prefix + _FIRST, kinds.get(_FIRST), over=True)
    else:
        yield from _stored(kinds[_FIRST], positions, prefix + _FIRST)
    yield from _stored(kinds[_THEN], positions, prefix + _THEN)


def _is_in_place(stored: _Stored, parts: _Parts) -> bool:
    if stored.prefix not in parts:
        return False
    if stored.kind is None:
        return _resumes(parts[stored.prefix.removesuffix(_FIRST)]) != "first"
    return stored.kind == type(parts[stored.prefix]).__name__


def _only_places(going_on: Sequence[_Stored], parts: _Parts) -> list[str] | None:
    """The leaves that have those classes, in that order."""

    def ways(wanted: Sequence[_Stored], leaves: list[str]) -> Iterator[list[str]]:
        if not wanted:
            yield []
            return
        for index, leaf in enumerate(leaves[: max(0, len(leaves) - len(wanted) + 1)]):
            if type(parts[leaf]).__name__ == wanted[0].kind:
                yield from ([leaf, *rest] for rest in ways(wanted[1:], leaves[index + 1 :]))

    def as_told(places: list[str]) -> bool:
        told = ((prefix, half) for prefix, part in parts.items() if (half := _resumes(part)))
        firsts = ((next((p for p in places if p.startswith(prefix)), None), prefix + half) for prefix, half in told)
        return all(place is None or place.startswith(half) for place, half in firsts)

    if len(found := list(islice(ways(going_on, _leaves(parts)), 2))) < 2:
        return found[0] if found else None
    if len(found := list(islice(filter(as_told, ways(going_on, _leaves(parts))), 2))) != 1:
        raise Misfit(
            "either half of its new Concat could go on from that. Say which, with resumes='first' or resumes='then'"
        )
    return found[0]


def _places_as_they_were(going_on: Sequence[_Stored], parts: _Parts) -> list[str]:
    """A half that has no position may give way to any other."""
    for each in going_on:
        if each.prefix not in parts:
            raise Misfit(f"its Concat no longer has the {each.kind} that was its `{each.prefix[:-1]}`. Put that back")
        if each.has_position and not _is_in_place(each, parts):
            now = type(parts[each.prefix]).__name__
            raise Misfit(f"its Concat's `{each.prefix[:-1]}` has changed from {each.kind} to {now}. Change it back")
    return [next(leaf for leaf in _leaves(parts) if leaf.startswith(each.prefix)) for each in going_on]


def _parts(source: Source[Any], prefix: str = "") -> _Parts:
    if not _is_concat(source):
        return {prefix: source}
    first, then = source.inner_sources
    return {prefix: source} | _parts(first, prefix + _FIRST) | _parts(then, prefix + _THEN)


def _leaves(parts: _Parts) -> list[str]:
    return [prefix for prefix, part in parts.items() if not _is_concat(part)]


def _is_concat(source: Source[Any]) -> bool:
    return type(source).__name__ == CONCAT and len(source.inner_sources) == 2


def _resumes(source: Source[Any]) -> str | None:
    return getattr(source, "resumes", None) if _is_concat(source) else None


def _kinds(source: Source[Any]) -> dict[str, str]:
    return {prefix: type(half).__name__ for prefix, half in zip((_FIRST, _THEN), source.inner_sources)}


def _has_position(prefix: str, positions: Mapping[str, Any]) -> bool:
    return any(name.startswith(prefix) for name in positions)
