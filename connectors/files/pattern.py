"""Which files a path, folder or pattern means, and what each is called."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import bracex

from flowlet import ConnectorError

from .compression import why_unreadable
from .listing import Identity, Listing, identity_of, look_at

_MOST_ALTERNATIVES = 10_000


class Pattern:
    """Blocks when it is made, since the disk decides whether `[1]` or `{a,b}` is part of a name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_file() and not path.is_dir():
            raise ConnectorError(f"{path} is a pipe or a device, where a job cannot resume: save its data to a file")
        has_braces = not path.exists() and len(alternatives(str(path))) > 1
        self.is_literal = path.is_file() or not (path.is_dir() or has_braces or glob.has_magic(str(path)))
        if self.is_literal:
            self.root, self.below_root = path.parent, [glob.escape(path.name)]
        elif path.is_dir():
            self.root, self.below_root = path, ["**/*"]
        else:
            self.root = Path()
            for part in path.parts:
                if glob.has_magic(part) or (has_braces and "{" in part and not (self.root / part).is_dir()):
                    break
                self.root /= part
            self.below_root = alternatives(str(path.relative_to(self.root)))

    def files(self) -> Listing:
        """Under all their names."""
        return look_at(self.root, in_order({name for each in self.below_root for name in self._glob("", each)}))

    def matches(self) -> Listing:
        """The files, for a source of lines."""
        require_lines(self.root, found := self.files())
        return found

    def unmatched(self) -> list[str]:
        """The pattern, or those of its alternatives, that no file matches."""
        empty = (each for each in self.below_root[:-1] or self.below_root if not self._has_a_match(each))
        return [str(self.path) if len(self.below_root) == 1 else str(self.root / each) for each in empty]

    def nothing_found(self) -> ConnectorError:
        if self.is_literal:
            return ConnectorError(f"{self.path} does not exist")
        return ConnectorError(f"no file {'is in' if self.root == self.path else 'matches'} {self.path}")

    def _has_a_match(self, pattern: str) -> bool:
        return any(look_at(self.root, [name]) for name in self._glob("", pattern))

    def _glob(self, folder: str, pattern: str) -> Iterator[str]:
        """`**` is walked here, since glob goes round and round a link to a folder above it."""
        parts = pattern.split("/")
        if "**" not in parts:
            yield from (folder + name for name in glob.glob(pattern, root_dir=self.root / folder))
            return
        cut = parts.index("**")
        rest = "/".join(parts[cut + 1 :]) or "*"
        for top in self._glob(folder, "/".join([*parts[:cut], ""])) if cut else [folder]:
            for below in self._walk(top, ()):
                yield from self._glob(below, rest)

    def _walk(self, folder: str, above: tuple[Identity, ...]) -> Iterator[str]:
        """A folder and all below it that are not hidden, each with a slash at its end."""
        below = []
        with suppress(OSError):
            if (identity := identity_of(os.stat(self.root / folder))) in above:
                return
            above += (identity,)
            with os.scandir(self.root / folder) as entries:
                below = [entry.name for entry in entries if not entry.name.startswith(".") and _is_folder(entry)]
        yield folder
        for name in below:
            yield from self._walk(f"{folder}{name}/", above)


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name.split("/"))


def require_lines(root: object, names: Iterable[str]) -> None:
    """A file that holds no lines is refused at once, where `on_error` has no say."""
    for name in names:
        if problem := why_unreadable(name):
            where = name if str(root) == "." else os.path.join(str(root), name)
            raise ConnectorError(f"{where} {problem}, or give a pattern that leaves it out")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def alternatives(pattern: str) -> list[str]:
    """What its braces stand for, and last the pattern itself, since a name may have braces too."""
    if "{" not in pattern:
        return [pattern]
    try:
        expanded = bracex.expand(pattern, keep_escapes=True, limit=_MOST_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise ConnectorError(f"the braces of {pattern} stand for over {_MOST_ALTERNATIVES} names: use *") from None
    return list(dict.fromkeys([*expanded, pattern]))
