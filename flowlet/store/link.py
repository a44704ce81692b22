"""The entry which says that a store is the cache of a remote."""

from pathlib import Path
from typing import TypedDict

import orjson

from . import addresses
from .base import Changes
from .image import StoreImage


class Link(TypedDict):
    remote: str
    log_id: str
    # The last segment that the remote was known to have, or 0 before the first, and its checkpoint.
    segment: int
    checkpoint: int


def read_link(image: StoreImage) -> Link | None:
    stored = image.get(addresses.LINK)
    return None if stored is None else orjson.loads(stored)


def needs_its_remote(directory: Path, link: Link) -> str:
    return (
        f"{directory} is a cache of {link['remote']}, where the job may have gone on since. Give that as "
        f"its remote. To run on the directory alone from now on, use `flowlet state detach {directory}`"
    )


def encode_link(link: Link) -> bytes:
    return orjson.dumps(link)


def unlinking(image: StoreImage | None = None) -> Changes:
    """The changes that make a store stand alone. There are none if the image shows that it does."""
    changes = Changes()
    if image is None or image.has(addresses.LINK):
        changes.clear(addresses.span_of(addresses.LINK))
    return changes
