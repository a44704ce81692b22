"""Tells a source's path from a URL."""

from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ..arguments import is_url, local_path, needs_extra, require_url
from .location import Disk, Location

if TYPE_CHECKING:
    from .objects import Objects


def locate(path: object, what: str) -> Path | str:
    """A path, or the URL of objects. A `file://` URL is a path, and needs no extra."""
    if not is_url(path) or "://" not in path:
        return local_path(path, what)
    if path.lower().startswith("file:///"):
        return local_path(unquote(path[len("file://") :]), what)
    return require_url(path, what)


def location_of(path: Path | str) -> Location:
    return Disk(path) if isinstance(path, Path) else objects_at(path)


def objects_at(url: str) -> "Objects":
    with needs_extra("remote", url):
        from .objects import Objects
    return Objects(url)
