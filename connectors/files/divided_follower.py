"""Follows one worker's part of the files, as if the others were not there."""

import os
from collections.abc import Iterator, Mapping

from flowlet import ConnectorError

from .content import Changed
from .division import Division
from .followed import Followed
from .follower import Follower
from .line_file import LineFile, Reading
from .listing import identity_of
from .pattern import Pattern
from .survey import Survey


class DividedFollower(Follower):
    """It takes up only files whose mark its worker reads, and a file that it has never comes to have another mark."""

    def __init__(self, pattern: Pattern, division: Division, reading: Reading) -> None:
        super().__init__(pattern, division.positions, reading, division.since_ns, division.origins)
        self._division = division
        # By name, how each file of another worker was last seen, and its origins.
        self._theirs: dict[str, tuple[tuple[object, ...], list[str]]] = {}

    def _add_new(self, survey: Survey, gone: Mapping[str, Followed]) -> None:
        self._origins, self.undecided = set(), set()
        super()._add_new(survey, gone)
        self._division.origins = self._origins

    def _new_names(self, survey: Survey) -> Iterator[str]:
        before, self._theirs = self._theirs, {}
        for name in super()._new_names(survey):
            if name in before and before[name][0] == _seen(survey.files[name]):
                self._theirs[name] = before[name]
                self._origins.update(before[name][1])
            else:
                yield name

    def _splits_for(self, name: str) -> Iterator[str]:
        return self._division.splits_for(name)

    def _takes(self, split: str, followed: Followed, survey: Survey) -> bool:
        name = followed.name
        try:
            mark = self._mark_of(followed) if super()._takes(split, followed, survey) else None
            if mark is not None and self._division.reads(mark):
                self._require_header(followed)
                return True
        except (Changed, FileNotFoundError):
            mark = None
        except OSError as error:
            raise ConnectorError(f"{followed.file.path} cannot be read: {error.strerror}") from error
        origins = self._origins_of(followed)
        self._origins.update(origins)
        if mark is not None:
            self._theirs[name] = _seen(survey.files[name]), origins
        elif not survey.generation_of(name):
            self.undecided.add(split)
        return False

    def _mark_of(self, followed: Followed) -> int | None:
        mark = self._division.mark_of(followed.head, ended=False)
        if mark is not None or not followed.size:
            return mark
        block = self._anew(followed).read_block()  # It raises if the file is damaged, which would otherwise wait.
        return self._division.mark_of(followed.head, ended=block.last and block.data == followed.head)

    def _require_header(self, followed: Followed) -> None:
        """The header that went with a truncation may be known only to another worker."""
        if self._division.lines > 1:
            (file := self._anew(followed)).read(1)
            if file.hole:
                raise ConnectorError(
                    f"{file.path} was truncated under its writer, and workers do not share the header that it had: "
                    "rotate it by renaming, or run one worker"
                )

    def _anew(self, followed: Followed) -> LineFile:
        file = LineFile(followed.file.path, None, self._reading)
        file.identity = followed.file.identity
        return file

    def _find_repaired(self, followed: Followed, survey: Survey) -> bool:
        """A repair of its first lines makes it a new file, which may be another worker's."""
        status = survey.files.get(followed.name)
        unread = followed.file.line < self._division.lines and not followed.file.hole
        if unread and status and status.st_size and identity_of(status) not in self._claimed:
            followed.file.notes["size"] = 0  # So that nothing counts as left unread.
            return False
        return super()._find_repaired(followed, survey)


def _seen(status: os.stat_result) -> tuple[object, ...]:
    return identity_of(status), status.st_size, status.st_mtime_ns, status.st_ctime_ns
