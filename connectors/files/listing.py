"""Which files a path or pattern means, and what each is called as a split."""

import glob
from itertools import takewhile
from pathlib import Path

from flowlet import ConnectorError


def list_files(pattern: Path) -> dict[str, Path]:
    """By split name, which leaves out the folder that all share, so that the folder can be moved."""
    if pattern.is_file():
        return {pattern.name: pattern}
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    if pattern.is_dir():
        raise ConnectorError(f"{pattern} is a folder: use a pattern such as {Path(glob.escape(str(pattern)), '*')}")
    if pattern.exists():
        raise ConnectorError(f"{pattern} is a pipe or a device, where a job cannot resume: save its data to a file")
    if root == pattern:
        raise ConnectorError(f"{pattern} does not exist")
    found = sorted(path for name in glob.glob(str(pattern), recursive=True) if (path := Path(name)).is_file())
    if not found:
        raise ConnectorError(f"no file matches {pattern}")
    return {path.relative_to(root).as_posix(): path for path in found}
