"""Makes the Bucket or the Folder that a URL or a store stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore.store import from_url

from flowlet.core.errors import StateError
from flowlet.core.masking import mask_text
from flowlet.store.base import RemoteFailure
from flowlet.store.lmdb_file import sync_directory

from .bucket import Bucket, failing_to
from .folder import Folder, folder_behind

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

# Enough for a stray 503. An outage must show, and is waited out further up.
_RETRIES: "RetryConfig" = {"max_retries": 3, "backoff": {"max_backoff": timedelta(seconds=1)}}


def open_bucket(remote: "str | ObjectStore", *, writing: bool, drafts: str | None = None) -> Bucket:
    """Asks no server. A folder that is missing is made, if it is for `writing`.

    `drafts` is for a folder that others read: files get the usual permissions, and lie under that key until whole.
    """
    name = name_of(remote)
    with failing_to("use", name):
        if (root := folder_behind(remote)) is not None:
            if writing and not root.is_dir():
                root.mkdir(parents=True, exist_ok=True)
                sync_directory(root.parent)
            return Folder(root.resolve(strict=True), name, drafts)
        if isinstance(remote, str):
            # No `client_options`, which would hide those of the environment.
            remote = from_url(remote, retry_config=_RETRIES)
        return Bucket(remote, name)


def name_of(remote: "str | ObjectStore") -> str:
    """A store's repr has its bucket and prefix, and none of its settings."""
    return remote.rstrip("/") if isinstance(remote, str) else mask_text(repr(remote))


@contextmanager
def as_state_error() -> Iterator[None]:
    """For a start, which does not wait for a remote: the cause is more likely a mistake than an outage."""
    try:
        yield
    except RemoteFailure as error:
        raise StateError(f"{error}. Check the URL, and the endpoint, region and login in the environment") from None
