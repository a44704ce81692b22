"""Gets at the stores of a job for `flowlet state`: its own, and those of its workers."""

import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from flowlet.checkpoint.inspection import StoredJob
from flowlet.checkpoint.manifest import Layout, only_a_part, read_manifest
from flowlet.core.errors import FlowletError, StateError
from flowlet.core.log import Log
from flowlet.core.options import Place
from flowlet.store.image import open_image, store_in
from flowlet.store.link import read_link
from flowlet.store.lmdb_file import FILE_NAME, check_pages
from flowlet.store.lock import LOCK_NAME, lock_directory

from .target import given_values, load_flow

LOG = Log("state")


@contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except StateError as error:
        unloadable = isinstance(error.__cause__, ImportError | AttributeError)
        raise click.ClickException(f"{error.__cause__}: pass --flow FILE" if unloadable else str(error)) from error
    except FlowletError as error:
        raise click.ClickException(str(error)) from error


def load(flow: str | None) -> None:
    if flow is not None:
        with redirect_stdout(sys.stderr):
            load_flow(flow)
    elif given_values() and click.get_current_context().params.get("flow", "") is None:
        raise click.UsageError("--set needs --flow FILE:FUNCTION")


def worker_folders(layout: Layout | None) -> list[str]:
    if layout is None:
        return []
    from flowlet.cluster.stores import folder_of

    return [folder_of(layout, worker) for worker in range(layout["workers"])]


@contextmanager
def reading(place: Place, flow: str | None = None, *, checking: bool = False) -> Iterator[StoredJob]:
    """`checking` looks at each store's pages before LMDB does, which may abort the process on a damaged one."""
    load(flow)
    with reporting(), ExitStack() as stack:

        def opened(store: Place) -> Path:
            folder = stack.enter_context(_at_hand(store))
            if checking:
                check_pages(store_in(folder))
            return folder

        root = stack.enter_context(open_image(opened(place)))
        if problem := only_a_part(manifest := read_manifest(root), place):
            raise StateError(problem)
        places = [place / folder for folder in worker_folders(manifest.get("layout"))]
        for worker, own in enumerate(places):
            if isinstance(own, Path) and not (own / FILE_NAME).exists():
                way_out = "The workers' stores count only together: restore them all, or start from a savepoint"
                if link := read_link(root):
                    way_out = f"Give its remote, {link['remote']}, to info, dump, verify or savepoint"
                raise StateError(f"{place} lacks the store of worker {worker}. {way_out}")
        yield StoredJob(root, [stack.enter_context(open_image(opened(own))) for own in places])


def exclusively(directory: Path, work: Callable[[], None]) -> None:
    """Also takes the workers' locks, since their processes may outlast their supervisor's for a moment."""

    async def locked(folders: Sequence[Path]) -> None:
        async with AsyncExitStack() as stack:
            for folder in folders:
                await stack.enter_async_context(lock_directory(folder, 0))
            work()

    # No job has ever run in a savepoint, which may well be read-only.
    folders = [directory, *sorted(directory.glob("workers/*/*/"))]
    with reporting():
        asyncio.run(locked([each for each in folders if (each / LOCK_NAME).exists() or (each / "pid").exists()]))


@contextmanager
def _at_hand(place: Place) -> Iterator[Path]:
    if isinstance(place, Path):
        yield place
        return
    from flowlet.remote import copies

    with TemporaryDirectory(prefix="flowlet-") as folder:
        asyncio.run(copies.download_copy(place, Path(folder), LOG))
        yield Path(folder)
