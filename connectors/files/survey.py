"""One look at the files that a source follows, and at those beside them that rotation may have made."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property

from .compression import without_compression
from .listing import Identity, Listing, identity_of, look_at, own_names
from .pattern import Pattern

_NUMBERED = re.compile(r"[-_.][-_.\dT]*\d")
_JOINT = re.compile(r"[-_.]")


def prefixes(name: str) -> Iterator[str]:
    """`a/app.log.1` gives `a/app`, `a/app.log` and itself."""
    for joint in _JOINT.finditer(name, name.rfind("/") + 2):
        yield name[: joint.start()]
    yield name


def stems(*names: str) -> set[str]:
    """What a rotated file's name begins with: `app.log` may become `app.log.1` or `app-1.log`."""
    return {stem for name in names for stem in (name, os.path.splitext(name)[0])}


class Survey:
    """`files` is what the pattern matches, and rotated generations of those written after `since_ns`.

    A generation has a number or a date after a followed name. Without them, a file that came and went
    between two looks would be missed.
    """

    def __init__(self, pattern: Pattern, origins: Collection[str], since_ns: int) -> None:
        self._pattern = pattern
        self.files = pattern.matches()
        self.matched = set(self.files)
        self._followed = {*self.files, *origins}
        self._other_names = [name for name in self._list_folders() if name not in self.files]
        generations = look_at(pattern.root, (name for name in self._other_names if self.generation_of(name)))
        self.files |= {name: status for name, status in generations.items() if status.st_mtime_ns > since_ns}
        self._by_identity = own_names(pattern.root, self.files)

    def generation_of(self, name: str) -> str | None:
        name = without_compression(name)
        numbered = (stem for stem in prefixes(name) if stem in self._followed and _NUMBERED.fullmatch(name, len(stem)))
        return next(numbered, None)

    def oldest_first(self, claimed: Collection[Identity]) -> list[str]:
        """One name of each of the other files. By name, except that a file's generations come before it."""
        names = (name for identity, name in self._by_identity.items() if identity not in claimed)

        def age(name: str) -> tuple[list[str], bool, int]:
            origin = self.generation_of(name)
            return (origin or name).split("/"), origin is None, self.files[name].st_mtime_ns

        return sorted(sorted(names, reverse=True), key=age)

    def has(self, name: str) -> bool:
        return name in self.files or name in self._others

    def status(self, name: str) -> os.stat_result:
        return self.files.get(name) or self._others[name]

    def name_of(self, identity: Identity, last_name: str) -> str | None:
        if last_name in self.files and identity_of(self.files[last_name]) == identity:
            return last_name
        return self._by_identity.get(identity) or self._others_by_identity.get(identity)

    def beginning_with(self, stem: str) -> list[str]:
        return self._by_prefix.get(stem, [])

    def _list_folders(self) -> Iterator[str]:
        for folder in {name[: name.rfind("/") + 1] for name in self._followed}:
            with suppress(FileNotFoundError, NotADirectoryError):
                yield from [folder + name for name in os.listdir(self._pattern.root / folder)]

    @cached_property
    def _others(self) -> Listing:
        return look_at(self._pattern.root, self._other_names)

    @cached_property
    def _others_by_identity(self) -> dict[Identity, str]:
        return own_names(self._pattern.root, self._others)

    @cached_property
    def _by_prefix(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self.files.keys() | self._others.keys():
            for prefix in prefixes(name):
                found[prefix].append(name)
        return found
