"""A folder that serves as a bucket."""

import os
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from obstore.store import LocalStore

from flowlet.core.threads import run_blocking
from flowlet.store.lmdb_file import sync_directory

from .bucket import Bucket, failing_to

if TYPE_CHECKING:
    from obstore.store import ObjectStore


class Folder(Bucket):
    """A folder, such as one on a network's file system. obstore would not sync what it writes there."""

    def __init__(self, root: Path, name: str, drafts: str | None = None) -> None:
        super().__init__(LocalStore(root), name)
        self._root = root
        self._drafts = None if drafts is None else root / drafts

    async def create(self, key: str, data: bytes) -> bool:
        with failing_to("write to", self.name):
            return await run_blocking(_create_file, self._root, key, data, self._drafts)

    async def delete(self, keys: list[str]) -> None:
        with failing_to("delete from", self.name):
            await run_blocking(self._delete_files, keys)

    def _delete_files(self, keys: list[str]) -> None:
        for key in keys:
            (self._root / key).unlink(missing_ok=True)


def folder_behind(remote: "str | ObjectStore") -> Path | None:
    if isinstance(remote, LocalStore):
        return remote.prefix or Path("/")
    if isinstance(remote, str) and (url := urlsplit(remote)).scheme == "file":
        return Path(unquote(url.path))
    return None


def _make_folder(folder: Path, root: Path) -> Path:
    """Never the root, which may be a volume that is gone."""
    if folder != root and not folder.is_dir():
        _make_folder(folder.parent, root)
        folder.mkdir(exist_ok=True)
        sync_directory(folder.parent)
    return folder


def _create_file(root: Path, key: str, data: bytes, drafts: Path | None) -> bool:
    """A link, unlike a rename, fails if the name is taken."""
    path = root / key
    _make_folder(path.parent, root)
    with NamedTemporaryFile(dir=_make_folder(drafts or path.parent, root), prefix=f"{path.name}.draft-") as draft:
        if drafts is not None:
            os.chmod(draft.name, drafts.stat().st_mode & 0o666)
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return False
        finally:  # Also what is there already may be an earlier try, which failed at this point.
            sync_directory(path.parent)
    return True
