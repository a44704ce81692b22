"""The entry which says that a store is the cache of a remote."""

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


def encode_link(link: Link) -> bytes:
    return orjson.dumps(link)


def unlinking(image: StoreImage | None = None) -> Changes:
    """The changes that make a store stand alone. There are none if the image shows that it does."""
    changes = Changes()
    if image is None or image.has(addresses.LINK):
        changes.clear(addresses.span_of(addresses.LINK))
    return changes
