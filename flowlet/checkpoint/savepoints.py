"""A savepoint is a folder with a compact copy of a store that holds no records in flight."""

import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.log import Log
from flowlet.core.options import Place
from flowlet.core.times import epoch_ms, to_datetime
from flowlet.store.copies import DRAFT, replace_store, write_copy
from flowlet.store.image import StoreImage, open_image, store_in
from flowlet.store.link import unlinking
from flowlet.store.lmdb_store import check_pages_if_small

from .compaction import Compaction
from .manifest import Manifest, at_rest, only_a_part, read_manifest

_PERIODIC_NAME = re.compile(r"savepoint-\d{8}T\d{6}\.\d{6}Z")
_PERIODIC_FORMAT = "savepoint-%Y%m%dT%H%M%S.%fZ"


def require_free(path: Path) -> None:
    try:
        taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
    except OSError as error:
        raise CheckpointError(f"cannot write a savepoint to {path}: {error}") from error
    if taken:
        raise already_exists(path)


def already_exists(place: Place) -> CheckpointError:
    return CheckpointError(f"cannot write a savepoint to {place}, which already exists: choose a new path")


def write_savepoint(image: StoreImage, path: Path, *, may_import: bool = True) -> set[str]:
    """Blocks. The folder appears whole, or not at all. Returns the steps that could not be compacted."""
    if problem := _not_whole(manifest := read_manifest(image), "its store", "DIRECTORY|URL"):
        raise CheckpointError(f"cannot take a savepoint of the job, because {problem}")
    if not at_rest(manifest):
        raise CheckpointError(
            "the last checkpoint holds records in flight, which a savepoint may not: "
            "stop the job cleanly first, or have it take the savepoint itself"
        )
    require_free(path)
    compaction = Compaction(image, may_import=may_import)
    write_copy(image, compaction.changes, path)
    return compaction.skipped


def report_savepoint(log: Log, path: Place, uncompacted: set[str]) -> None:
    log.info("wrote a savepoint to %s", path)
    for step in sorted(uncompacted):
        log.warning("step %r may still hold deleted or replaced values there: its state could not be loaded", step)


def fill_from_savepoint(directory: Path, savepoint: Path) -> None:
    """Blocks."""
    store = store_in(savepoint)
    if not Path(f"{store}-lock").exists():  # Or else a job may be writing there.
        check_pages_if_small(store)
    with open_image(savepoint) as image:
        require_whole(image, savepoint)
        replace_store(image, directory, unlinking(image))


def require_whole(image: StoreImage, savepoint: Place) -> None:
    if problem := _not_whole(read_manifest(image), savepoint, savepoint):
        raise StateError(f"from_savepoint needs a job's whole state, but {problem}")


def _not_whole(manifest: Manifest, subject: object, argument: object) -> str | None:
    if "layout" not in manifest:
        return only_a_part(manifest, subject)
    return (
        f"{subject} only names the stores of the job's workers. "
        f"`flowlet state savepoint {argument} NEW` makes one savepoint of them all"
    )


def periodic_name(now_ms: int) -> str:
    return to_datetime(now_ms).strftime(_PERIODIC_FORMAT)


def is_periodic(name: str) -> bool:
    return _PERIODIC_NAME.fullmatch(name) is not None


def periodic_savepoints(folder: Path) -> list[Path]:
    """Oldest first. Anything else in the folder is not ours."""
    return sorted(path for path in folder.glob("savepoint-*") if is_periodic(path.name))


def remove_periodic(folder: Path, kept: list[str]) -> None:
    """Blocks. Also removes those that a kill has cut short."""
    drafts = [draft for draft in folder.glob(f"{DRAFT}*") if _PERIODIC_NAME.match(draft.name.removeprefix(DRAFT))]
    for path in [*drafts, *periodic_savepoints(folder)]:
        if path.name not in kept:
            shutil.rmtree(path)


def last_taken_ms(names: list[str], now_ms: int) -> int:
    """Now, if there is none or the newest is dated later."""
    newest = [datetime.strptime(name, _PERIODIC_FORMAT) for name in names[-1:]]
    return min([now_ms, *(epoch_ms(taken.replace(tzinfo=UTC)) for taken in newest)])
