"""Keeps track of followed files as they arrive, grow, are rotated and go."""

import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from flowlet import ConnectorError

from .followed import Followed
from .line_file import Identity, Position, Reading, identity_of
from .listing import Pattern
from .survey import Survey, prefixes, stems

# How long after its last write a copy may still be waiting for its original to be truncated or removed.
_COPY_WAIT_SECONDS = 10.0
_MOST_LOOKS = 20


class Follower:
    """It only blocks, and leaves the job's context to its source."""

    def __init__(self, pattern: Pattern, positions: Mapping[str, Position], reading: Reading) -> None:
        if not pattern.root.is_dir():
            raise ConnectorError(f"the folder {pattern.root} does not exist, so {pattern.path} cannot be followed")
        self._pattern = pattern
        self._reading = reading
        stored = (position[4].get("since_ns") for position in positions.values() if position[4:])
        self._since_ns = min(filter(None, stored), default=time.time_ns())
        self.files = {split: self._follow(split, position) for split, position in positions.items()}
        self._claimed: set[Identity] = set()

    def look(self) -> dict[str, Followed]:
        """Brings `files` up to date, and returns those that are gone."""
        self._claimed = set()
        lost, earlier = self.files, None
        for _ in range(_MOST_LOOKS):
            survey = Survey(self._pattern, {each.origin for each in self.files.values()}, self._since_ns)
            # All by identity first, so that no file takes another's for its copy.
            lost = {split: each for split, each in lost.items() if not self._find_itself(each, survey)}
            lost = {split: each for split, each in lost.items() if not self._find_copy(each, survey)}
            # A file is gone only if nothing was renamed around it while it was looked for.
            nearby = {name for each in lost.values() for name in survey.named_like(each.name, each.origin)}
            scene = {name: identity_of(survey.status(name)) for name in nearby}
            if not lost or scene == earlier:
                break
            earlier = scene
        lost = {split: each for split, each in lost.items() if not self._find_repaired(each, survey)}
        for split in lost:
            del self.files[split]
        self._add_new(survey, lost)
        return lost

    def _follow(self, split: str, position: Position | None) -> Followed:
        return Followed(self._pattern.root, split, position, self._reading, self._since_ns)

    def _find_itself(self, followed: Followed, survey: Survey) -> bool:
        identity = followed.file.notes["identity"]
        name = survey.name_of(identity, followed.name)
        if name is None or identity in self._claimed:
            return False
        # Inodes are reused, and an empty file has no content to know it by.
        if followed.was_empty and followed.name not in prefixes(name):
            return False
        if found := followed.goes_on_in(name, survey.status(name)):
            self._claimed.add(identity)
        return found

    def _find_copy(self, followed: Followed, survey: Survey) -> bool:
        if followed.was_empty:
            return False
        own_names = (followed.name, f"{followed.name}.gz")
        candidates = []
        for name in survey.named_like(followed.name, followed.origin):
            status = survey.status(name)
            fresh = status.st_mtime_ns > self._since_ns
            if identity_of(status) not in self._claimed and (fresh or name in own_names or survey.generation_of(name)):
                candidates.append((name, status, fresh))
        # Its own name last: a new file there may begin as the old one did, with a header.
        candidates.sort(key=lambda candidate: candidate[0] == followed.name)
        found = any(followed.goes_on_in(name, status) for name, status, _ in candidates)
        if not found and survey.name_of(followed.file.notes["identity"], followed.name) == followed.name:  # Truncated.
            copies = ((name, status) for name, status, fresh in candidates if fresh and name != followed.name)
            found = any(followed.was_read_past(name, status) for name, status in copies)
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
        if followed.file.offset and followed.name == followed.origin and not survey.generation_of(followed.name):
            raise ConnectorError(
                f"{followed.file.path} has been shortened, replaced or damaged since its first {followed.file.offset} "
                "bytes were read, and no rotated copy of it is in its folder, so lines may be missing. Put the old "
                f"file beside it as {followed.file.path.name}.1, or give the old one up by moving this one away for "
                "one start"
            )
        return False

    def _add_new(self, survey: Survey, gone: Mapping[str, Followed]) -> None:
        new: dict[str, Followed] = {}
        unclaimed = [name for name, status in survey.files.items() if identity_of(status) not in self._claimed]
        for name in survey.oldest_first(unclaimed):
            status = survey.files[name]
            splits = (f"{name}#{number}" if number > 1 else name for number in count(1))
            split = next(each for each in splits if each not in self.files and each not in gone and each not in new)
            followed = self._follow(split, None)
            followed.file.notes.update(name=name, origin=name if name in survey.matched else survey.generation_of(name))
            if identity_of(status) not in self._claimed and followed.goes_on_in(name, status):
                new[split] = followed
                self._claimed.add(identity_of(status))
        if new:
            self.files |= self._without_copies(new, survey)

    def _without_copies(self, new: dict[str, Followed], survey: Survey) -> dict[str, Followed]:
        """Rotation copies or compresses a file before it truncates or removes it. Until then there are two."""
        originals = defaultdict(list)
        for followed in self.files.values():
            for stem in stems(followed.name, followed.origin):
                originals[stem].append(followed)
        for followed in new.values():
            originals[followed.name].append(followed)

        def waits(file: Followed) -> bool:
            if time.time() - survey.files[file.name].st_ctime > _COPY_WAIT_SECONDS:
                return False
            namesakes = (each for prefix in prefixes(file.name) for each in originals.get(prefix, ()))
            return any(file.name not in (each.name, each.origin) and each.may_be_copied_to(file) for each in namesakes)

        return {split: followed for split, followed in new.items() if not waits(followed)}
