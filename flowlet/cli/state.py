"""`flowlet state`."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import orjson

from flowlet.checkpoint import inspection
from flowlet.checkpoint.compaction import Compaction
from flowlet.checkpoint.manifest import Manifest, batches_in, pending_output, read_manifest, unfinished_in
from flowlet.checkpoint.options import require_place
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.errors import FlowletError, StateError, brief
from flowlet.core.log import Log
from flowlet.core.options import Place, is_url, require_url
from flowlet.core.times import to_datetime
from flowlet.job.savepoints import save
from flowlet.plan.planner import ChannelId
from flowlet.store.copies import replace_store
from flowlet.store.image import StoreImage, open_image, store_in
from flowlet.store.link import read_link, unlinking
from flowlet.store.lmdb_file import FILE_NAME, check_pages
from flowlet.store.lock import LOCK_NAME, lock_directory

from .logs import WorkerLog
from .plain_json import plain
from .summary import columns, printable
from .target import load_flow

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_LOG = Log("state")


def _to_place(context: click.Context, parameter: click.Parameter, text: str) -> Place:
    with _reporting():
        remote = is_url(text) and not os.path.isdir(text)
        return require_url(text, "the state") if remote else _FOLDER.convert(text, parameter, context)


_directory = click.argument("directory", metavar="DIRECTORY|URL", callback=_to_place)
_flow = click.option("--flow", metavar="FILE[:NAME]", help="Load this flow first, for the classes in its state.")


@click.group()
def state() -> None:
    """Look into and look after a state directory, a remote or a savepoint. A URL is downloaded first."""
    click.get_current_context().call_on_close(WorkerLog("info").withdraw)  # For the progress of a download.


@state.command()
@_directory
@_flow
def info(directory: Place, flow: str | None) -> None:
    """Show the last checkpoint: sizes by step, records in flight, positions."""
    with _reading(directory, flow) as (image, manifest):
        taken = f" of {to_datetime(manifest['time_ms']):%Y-%m-%d %H:%M:%S} UTC" if manifest["checkpoint"] else ""
        click.echo(f"flow {printable(manifest['flow'])}{', finished' if manifest['finished'] else ''}")
        click.echo(f"checkpoint {manifest['checkpoint']}{taken}")
        click.echo(f"store {manifest['store_id']}, format {manifest['format']}, {image.path.stat().st_size:,} bytes")
        click.echo("" if (link := read_link(image)) is None else f"a cache of {printable(link['remote'])}\n")
        click.echo("\n".join(columns(_step_rows(image, manifest))))
        for name, step in manifest["steps"].items():
            for split, position in inspection.positions(image, name, step).items():
                click.echo(f"position of {printable(name)}{split and f' in {printable(split)}'}: {brief(position)}")


@state.command()
@_directory
@click.argument("step")
@_flow
def dump(directory: Place, step: str, flow: str | None) -> None:
    """Print a step's keyed state, or a source's positions, as JSON Lines."""
    with _reading(directory, flow) as (image, manifest):
        stored = manifest["steps"].get(step)
        if stored is None:
            raise click.UsageError(f"there is no step {step!r}: choose from {', '.join(map(repr, manifest['steps']))}")
        for split, position in inspection.positions(image, step, stored).items():
            click.echo(orjson.dumps({"split": plain(split), "position": plain(position)}))
        for entry in inspection.entries(image, step, stored):
            click.echo(orjson.dumps(plain(entry)))


@state.command()
@_directory
def verify(directory: Place) -> None:
    """Check every page and every checksum. No job may be running in a directory."""

    def check(folder: Path) -> None:
        check_pages(store_in(folder))
        with _reading(folder) as (image, manifest):
            count = inspection.check_contents(image, manifest)
        click.echo(f"{directory} is sound: checkpoint {manifest['checkpoint']}, {count:,} entries")

    with _at_hand(directory) as folder:
        _exclusively(folder, check)


@state.command()
@_directory
@click.argument("savepoint")
@_flow
def savepoint(directory: Place, savepoint: str, flow: str | None) -> None:
    """Copy the last checkpoint to a folder or a URL. It must hold no records in flight, as after a clean stop."""

    async def write(path: Path) -> set[str]:
        return write_savepoint(image, path, may_import=flow is not None)

    with _reporting():
        place = require_place(savepoint, "the savepoint")
    with _reading(directory, flow) as (image, _):
        _warn_of(asyncio.run(save(place, write, None, _LOG)))
    click.echo(f"wrote a savepoint to {savepoint}")


@state.command()
@_directory
@_flow
def compact(directory: Place, flow: str | None) -> None:
    """Remove what was deleted or replaced, and give the space back. Stop the job first: on a URL this fences it."""

    def rewrite(folder: Path) -> None:
        with _reading(folder) as (image, _):
            if (link := read_link(image)) is not None:
                raise StateError(f"{folder} is a cache of {link['remote']}: compact that, and empty the directory")
            before, compaction = image.path.stat().st_size, Compaction(image, may_import=flow is not None)
            replace_store(image, folder, compaction.changes)
        _warn_of(compaction.skipped)
        sizes[:] = before, (folder / FILE_NAME).stat().st_size

    sizes: list[int] = []
    _load(flow)
    if isinstance(directory, Path):
        _exclusively(directory, rewrite)
    else:
        from flowlet.remote import copies

        with _reporting():
            asyncio.run(copies.rewrite(directory, rewrite, _LOG))
    click.echo("{:,} bytes are now {:,}".format(*sizes))


@state.command()
@click.argument("directory", type=_FOLDER)
def detach(directory: Path) -> None:
    """Cut a directory's link to its remote, so that the job can go on without one, or on a new one.

    The directory must be that of the job's last run. Never start on the old remote again.
    """

    def cut(folder: Path) -> None:
        with _reading(folder) as (image, _):
            if (link := read_link(image)) is None:
                raise StateError(f"{folder} has no remote")
            replace_store(image, folder, unlinking())
        click.echo(f"{folder} is no longer a cache of {printable(link['remote'])}")

    _exclusively(directory, cut)


def _warn_of(uncompacted: set[str]) -> None:
    for step in sorted(uncompacted):
        click.echo(
            f"Warning: step {printable(step)} may still hold values that were deleted or replaced, because the classes "
            "in its state could not be loaded: pass --flow FILE, with the program that stored them. If that was run "
            "as a script and defines them itself, use job.savepoint() in it",
            err=True,
        )


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except StateError as error:
        unloadable = isinstance(error.__cause__, ImportError | AttributeError)
        raise click.ClickException(f"{error.__cause__}: pass --flow FILE" if unloadable else str(error)) from error
    except FlowletError as error:
        raise click.ClickException(str(error)) from error


def _load(flow: str | None) -> None:
    if flow is not None:
        with redirect_stdout(sys.stderr):
            load_flow(flow)


@contextmanager
def _at_hand(place: Place) -> Iterator[Path]:
    if isinstance(place, Path):
        yield place
        return
    from flowlet.remote import copies

    with _reporting(), TemporaryDirectory(prefix="flowlet-") as folder:
        asyncio.run(copies.download_copy(place, Path(folder), _LOG))
        yield Path(folder)


@contextmanager
def _reading(place: Place, flow: str | None = None) -> Iterator[tuple[StoreImage, Manifest]]:
    _load(flow)
    with _at_hand(place) as directory, _reporting(), open_image(directory) as image:
        yield image, read_manifest(image)


def _exclusively(directory: Path, work: Callable[[Path], None]) -> None:
    async def locked() -> None:
        async with lock_directory(directory, 0):
            work(directory)

    with _reporting():
        # No job has ever run in a savepoint, which may well be read-only.
        asyncio.run(locked()) if any((directory / name).exists() for name in (LOCK_NAME, "pid")) else work(directory)


def _step_rows(image: StoreImage, manifest: Manifest) -> list[list[str]]:
    rows = [["step", "kind", "subtasks", "bytes", "in flight", "unpublished"]]
    for name, step in manifest["steps"].items():
        inputs = [channel for channel in manifest["channels"] if ChannelId(*channel["id"]).receiver == name]
        waiting = [*unfinished_in(step), *(batch for channel in inputs for batch in batches_in(channel))]
        records = (sum(batch["records"] for batch in batches) for batches in (waiting, pending_output(step)))
        figures = (len(step["subtasks"]), inspection.stored_bytes(image, step), *records)
        rows.append([printable(name), step["kind"], *(f"{figure:,}" for figure in figures)])
    return rows
