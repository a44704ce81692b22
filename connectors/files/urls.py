"""Tells a source's path from a URL."""

from pathlib import Path
from urllib.parse import unquote

from ..arguments import is_url, local_path, needs_extra, require_url
from .location import Disk, Location


def locate(path: object, what: str) -> Path | str:
    """A path, or the URL of objects. A `file://` URL is a path, and needs no extra."""
    if not is_url(path) or "://" not in path:
        return local_path(path, what)
    if path.lower().startswith("file:///"):
        return local_path(unquote(path[len("file://") :]), what)
    return require_url(path, what)


def location_of(path: Path | str) -> Location:
    if isinstance(path, Path):
        return Disk(path)
    with needs_extra("remote", path):
        from .objects import Objects
    return Objects(path)
