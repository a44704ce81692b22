"""Keeps track of followed files as they arrive, grow, are rotated and go."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial

from flowlet import ConnectorError

from .compression import BY_SUFFIX
from .division import followed_since, numbered
from .followed import Followed
from .heads import ByHead, head_of
from .line_file import LineFile, Position, Reading
from .listing import Identity, identity_of
from .pattern import Pattern
from .survey import Survey, prefixes, stems

# How long after its last write a copy may still be waiting for its original to be truncated or removed.
_COPY_WAIT_SECONDS = 10.0
_MOST_LOOKS = 20


class Follower:
    """It only blocks, and leaves the job's context to its source."""

    def __init__(
        self,
        pattern: Pattern,
        positions: Mapping[str, Position],
        reading: Reading,
        since_ns: int | None = None,
        origins: Iterable[str] = (),
    ) -> None:
        if not pattern.root.is_dir():
            raise ConnectorError(f"the folder {pattern.root} does not exist, so {pattern.path} cannot be followed")
        self._pattern = pattern
        self._reading = reading
        self._since_ns = since_ns or followed_since(positions)
        self.files = {split: self._follow(split, position) for split, position in positions.items()}
        self.undecided: set[str] = set()
        """A split for each file that does not show yet which worker will read it."""
        # Besides those of `files`.
        self._origins = set(origins)
        self._claimed: set[Identity] = set()
        self._real_root = ""

    def look(self) -> dict[str, Followed]:
        """Brings `files` up to date, and returns those that are gone."""
        if not self.files:  # What was not there may have turned out to be a folder, or a name with brackets.
            self._pattern = Pattern(self._pattern.path)
        self._claimed = set()
        lost, earlier = self.files, None
        for _ in range(_MOST_LOOKS):
            self._real_root = self._resolve_root()
            origins = {name for each in self.files.values() for name in self._origins_of(each)}
            survey = Survey(self._pattern, origins | self._origins, self._since_ns)
            # All by identity first, so that no file takes another's for its copy.
            lost = {split: each for split, each in lost.items() if not self._find_itself(each, survey)}
            # The furthest first: a run without `follow` may have stored a position for each name of one file.
            furthest_first = sorted(lost.items(), key=lambda item: -item[1].file.offset)
            copies = cache(partial(self._possible_copies, survey))
            lost = {split: each for split, each in furthest_first if not self._find_copy(each, survey, copies)}
            # A file is gone only if nothing was renamed around it, nor its folder pointed elsewhere, meanwhile.
            nearby = {stem for each in lost.values() for stem in self._stems_of(each)}
            scene = {name: identity_of(survey.status(name)) for stem in nearby for name in survey.beginning_with(stem)}
            if not lost or (scene == earlier and self._real_root == self._resolve_root()):
                break
            earlier = scene
        lost = {split: each for split, each in lost.items() if not self._find_repaired(each, survey)}
        for split in lost:
            del self.files[split]
        self._add_new(survey, lost)
        return lost

    def _resolve_root(self) -> str:
        return os.path.join(os.path.realpath(self._pattern.root), "")

    def _follow(self, split: str, position: Position | None) -> Followed:
        return Followed(self._pattern.root, split, position, self._reading, self._since_ns)

    def _origins_of(self, followed: Followed) -> list[str]:
        """A link's target is rotated in its own folder, and stays there when the link is pointed elsewhere."""
        target = followed.target
        return [followed.origin] if target is None else [followed.origin, target.removeprefix(self._real_root)]

    def _stems_of(self, followed: Followed) -> set[str]:
        return stems(followed.name, *self._origins_of(followed))

    def _find_itself(self, followed: Followed, survey: Survey) -> bool:
        identity = followed.file.notes["identity"]
        name = survey.name_of(identity, followed.name)
        if name is None or identity in self._claimed:
            return False
        # Inodes are reused, and an empty file has no content to know it by.
        if followed.was_empty and {followed.name, *self._origins_of(followed)}.isdisjoint(prefixes(name)):
            return False
        by_link = followed.target is not None and followed.name == followed.origin
        if not followed.goes_on_in(name, survey.status(name)):
            return False
        if by_link and name not in survey.matched:
            self._move_with_the_link(followed, survey)
        self._claimed.add(followed.file.notes["identity"])
        return True

    def _move_with_the_link(self, followed: Followed, survey: Survey) -> None:
        """If it now points at a whole copy, as after a move to another disk. A header alone shows nothing."""
        status = survey.files.get(followed.origin)
        is_free = status is not None and identity_of(status) not in self._claimed
        if status and is_free and status.st_size >= followed.size and b"\n" in followed.head[:-1]:
            followed.goes_on_in(followed.origin, status)

    def _possible_copies(self, survey: Survey, stem: str) -> ByHead[str]:
        unclaimed = (name for name in survey.beginning_with(stem) if self._is_unclaimed(name, survey))
        names = (name for name in unclaimed if self._is_fresh(name, survey) or survey.generation_of(name))
        return ByHead((head_of(LineFile(self._pattern.root / name, None, self._reading)), name) for name in names)

    def _is_unclaimed(self, name: str, survey: Survey) -> bool:
        return survey.has(name) and identity_of(survey.status(name)) not in self._claimed

    def _is_fresh(self, name: str, survey: Survey) -> bool:
        return survey.status(name).st_mtime_ns > self._since_ns

    def _find_copy(self, followed: Followed, survey: Survey, copies: Callable[[str], ByHead[str]]) -> bool:
        if followed.was_empty:
            return False
        own = followed.name
        names = {name for stem in self._stems_of(followed) for name in copies(stem).alike(followed.head)}
        names |= {own, *(own + suffix for suffix in BY_SUFFIX)}
        # Newest first, and its own name last: a new file there may begin as the old one did, with a header.
        candidates = sorted(
            (name for name in names if self._is_unclaimed(name, survey)),
            key=lambda name: (name == own, -survey.status(name).st_mtime_ns, name),
        )
        found = any(followed.goes_on_in(name, survey.status(name)) for name in candidates)
        if not found and survey.name_of(followed.file.notes["identity"], own) == own:  # Truncated.
            fresh = (name for name in candidates if name != own and self._is_fresh(name, survey))
            found = any(followed.was_read_past(name, survey.status(name)) for name in fresh)
        if found:
            self._claimed.add(followed.file.notes["identity"])
        return found

    def _find_repaired(self, followed: Followed, survey: Survey) -> bool:
        """For a file with no copy. Raises if something else has taken its place."""
        status = survey.files.get(followed.name)
        if status is None or identity_of(status) in self._claimed:
            return False
        if status.st_size and not followed.was_empty and followed.was_repaired(status):
            self._claimed.add(identity_of(status))
            return True
        is_current = followed.name == followed.origin and not survey.generation_of(followed.name)
        if followed.file.offset and is_current and not followed.was_left_behind():
            raise ConnectorError(
                f"{followed.file.path} has been shortened, replaced or damaged since its first {followed.file.offset} "
                "bytes were read, and no rotated copy of it is in its folder, so lines may be missing. Put the old "
                f"file beside it as {followed.file.path.name}.1, or give the old one up by moving this one away for "
                "one start"
            )
        return False

    def _add_new(self, survey: Survey, gone: Mapping[str, Followed]) -> None:
        new: dict[str, Followed] = {}
        # A writer whose file is truncated does not write its header again.
        earlier = (*gone.values(), *self.files.values())
        headers = {each.origin: each.file.notes["header"] for each in earlier if "header" in each.file.notes}
        for name in self._new_names(survey):
            splits = self._splits_for(name)
            split = next(each for each in splits if each not in self.files and each not in gone and each not in new)
            followed = self._follow(split, None)
            followed.file.notes.update(name=name, origin=name if name in survey.matched else survey.generation_of(name))
            if followed.origin in headers:
                followed.file.notes["header"] = headers[followed.origin]
            if self._takes(split, followed, survey):
                new[split] = followed
                self._claimed.add(identity_of(survey.files[name]))
        if new:
            self.files |= self._without_copies(new, survey)

    def _new_names(self, survey: Survey) -> Iterable[str]:
        return survey.oldest_first(self._claimed)

    def _splits_for(self, name: str) -> Iterator[str]:
        return numbered(name)

    def _takes(self, split: str, followed: Followed, survey: Survey) -> bool:
        return followed.goes_on_in(followed.name, survey.files[followed.name])

    def _without_copies(self, new: dict[str, Followed], survey: Survey) -> dict[str, Followed]:
        """Rotation copies or compresses a file before it truncates or removes it. Until then there are two."""
        originals = defaultdict(list)
        for followed in self.files.values():
            for stem in self._stems_of(followed):
                originals[stem].append(followed)
        for followed in new.values():
            for name in {followed.name, *self._origins_of(followed)[1:]}:
                originals[name].append(followed)
        by_head = cache(lambda stem: ByHead((each.head, each) for each in originals.get(stem, ())))

        def waits(file: Followed) -> bool:
            if time.time() - survey.files[file.name].st_ctime > _COPY_WAIT_SECONDS:
                return False
            namesakes = (each for prefix in prefixes(file.name) for each in by_head(prefix).alike(file.head))
            return any(file.name not in (each.name, each.origin) and each.may_be_copied_to(file) for each in namesakes)

        return {split: followed for split, followed in new.items() if not waits(followed)}
