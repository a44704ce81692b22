"""`flowlet state`."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import click
import orjson

from flowlet.checkpoint import inspection
from flowlet.checkpoint.compaction import Compaction
from flowlet.checkpoint.manifest import Manifest, batches_in, pending_output, read_manifest, unfinished_in
from flowlet.checkpoint.options import require_path
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.errors import FlowletError, StateError, brief
from flowlet.core.times import to_datetime
from flowlet.plan.planner import ChannelId
from flowlet.store.copies import replace_store
from flowlet.store.image import StoreImage, open_image, store_in
from flowlet.store.lmdb_file import FILE_NAME, check_pages
from flowlet.store.lock import LOCK_NAME, lock_directory

from .plain_json import plain
from .summary import columns, printable
from .target import load_flow

_directory = click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
_flow = click.option("--flow", metavar="FILE[:NAME]", help="Load this flow first, for the classes in its state.")


@click.group()
def state() -> None:
    """Look into and look after a state directory or a savepoint."""


@state.command()
@_directory
@_flow
def info(directory: Path, flow: str | None) -> None:
    """Show the last checkpoint: sizes by step, records in flight, positions."""
    with _reading(directory, flow) as (image, manifest):
        taken = f" of {to_datetime(manifest['time_ms']):%Y-%m-%d %H:%M:%S} UTC" if manifest["checkpoint"] else ""
        click.echo(f"flow {printable(manifest['flow'])}{', finished' if manifest['finished'] else ''}")
        click.echo(f"checkpoint {manifest['checkpoint']}{taken}")
        click.echo(f"store {manifest['store_id']}, format {manifest['format']}, {image.path.stat().st_size:,} bytes\n")
        click.echo("\n".join(columns(_step_rows(image, manifest))))
        for name, step in manifest["steps"].items():
            for split, position in inspection.positions(image, name, step).items():
                click.echo(f"position of {printable(name)}{split and f' in {printable(split)}'}: {brief(position)}")


@state.command()
@_directory
@click.argument("step")
@_flow
def dump(directory: Path, step: str, flow: str | None) -> None:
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
def verify(directory: Path) -> None:
    """Check every page and every checksum. No job may be running there."""

    def check() -> None:
        check_pages(store_in(directory))
        with _reading(directory) as (image, manifest):
            count = inspection.check_contents(image, manifest)
        click.echo(f"{directory} is sound: checkpoint {manifest['checkpoint']}, {count:,} entries")

    _exclusively(directory, check)


@state.command()
@_directory
@click.argument("savepoint", type=click.Path(path_type=Path))
@_flow
def savepoint(directory: Path, savepoint: Path, flow: str | None) -> None:
    """Copy the last checkpoint to a savepoint. It must hold no records in flight, as after a clean stop."""
    with _reading(directory, flow) as (image, _):
        _warn_of(write_savepoint(image, require_path(savepoint, "the savepoint"), may_import=flow is not None))
    click.echo(f"wrote a savepoint to {savepoint}")


@state.command()
@_directory
@_flow
def compact(directory: Path, flow: str | None) -> None:
    """Remove what was deleted or replaced, and give the space back. No job may be running there."""

    def rewrite() -> None:
        with _reading(directory, flow) as (image, _):
            before, compaction = image.path.stat().st_size, Compaction(image, may_import=flow is not None)
            replace_store(image, directory, compaction.changes)
        _warn_of(compaction.skipped)
        click.echo(f"{before:,} bytes are now {(directory / FILE_NAME).stat().st_size:,}")

    _exclusively(directory, rewrite)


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


@contextmanager
def _reading(directory: Path, flow: str | None = None) -> Iterator[tuple[StoreImage, Manifest]]:
    if flow is not None:
        with redirect_stdout(sys.stderr):
            load_flow(flow)
    with _reporting(), open_image(directory) as image:
        yield image, read_manifest(image)


def _exclusively(directory: Path, work: Callable[[], None]) -> None:
    async def locked() -> None:
        async with lock_directory(directory, 0):
            work()

    with _reporting():
        # No job has ever run in a savepoint, which may well be read-only.
        asyncio.run(locked()) if any((directory / name).exists() for name in (LOCK_NAME, "pid")) else work()


def _step_rows(image: StoreImage, manifest: Manifest) -> list[list[str]]:
    rows = [["step", "kind", "subtasks", "bytes", "in flight", "unpublished"]]
    for name, step in manifest["steps"].items():
        inputs = [channel for channel in manifest["channels"] if ChannelId(*channel["id"]).receiver == name]
        waiting = [*unfinished_in(step), *(batch for channel in inputs for batch in batches_in(channel))]
        records = (sum(batch["records"] for batch in batches) for batches in (waiting, pending_output(step)))
        figures = (len(step["subtasks"]), inspection.stored_bytes(image, step), *records)
        rows.append([printable(name), step["kind"], *(f"{figure:,}" for figure in figures)])
    return rows
