"""`flowlet state`."""

import asyncio
import os
from pathlib import Path

import click
import orjson

from flowlet.checkpoint.compaction import Compaction
from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.options import require_place
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.errors import StateError
from flowlet.core.options import Place, is_url, require_url
from flowlet.job.savepoints import save
from flowlet.store.copies import replace_store
from flowlet.store.image import StoreImage, open_image
from flowlet.store.link import read_link, unlinking
from flowlet.store.lmdb_file import FILE_NAME

from .logs import WorkerLog
from .plain_json import plain
from .state_info import checkpoints, describe
from .stored import LOG, exclusively, load, reading, reporting, worker_folders
from .summary import printable
from .target import set_option

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def _to_place(context: click.Context, parameter: click.Parameter, text: str) -> Place:
    with reporting():
        remote = is_url(text) and not os.path.isdir(text)
        return require_url(text, "the state") if remote else _FOLDER.convert(text, parameter, context)


_directory = click.argument("directory", metavar="DIRECTORY|URL", callback=_to_place)
_flow = click.option("--flow", metavar="FILE[:NAME]", help="Load this flow first, for the classes in its state.")


@click.group()
def state() -> None:
    """Look into and look after a state directory, a remote or a savepoint. A URL is downloaded first.

    For a job of several workers, give the job's own directory or remote, not a folder under workers/.
    """
    click.get_current_context().call_on_close(WorkerLog("info").withdraw)  # For the progress of a download.


@state.command()
@_directory
@_flow
@set_option
def info(directory: Place, flow: str | None) -> None:
    """Show the last checkpoint: sizes by step, records in flight, positions."""
    with reading(directory, flow) as job:
        for line in describe(job):
            click.echo(line)


@state.command()
@_directory
@click.argument("step")
@_flow
@set_option
def dump(directory: Place, step: str, flow: str | None) -> None:
    """Print a step's keyed state, or a source's positions, as JSON Lines.

    A line has the table, the key and the value, and time_ms for state that is filed by time. A dict whose keys are not
    all strings becomes a list of pairs, and any other value that JSON cannot hold exactly becomes its repr.

    While this reads, as when it is piped to a pager, a running job cannot reuse freed space and its file grows.
    """
    with reading(directory, flow) as job:
        if step not in job.kinds:
            raise click.UsageError(f"there is no step {step!r}: choose from {', '.join(map(repr, job.kinds))}")
        for _, split, position in job.positions(step):
            click.echo(orjson.dumps({"split": plain(split), "position": plain(position)}))
        for entry in job.entries(step):
            click.echo(orjson.dumps(plain(entry)))


@state.command()
@_directory
def verify(directory: Place) -> None:
    """Check every page and every checksum. No job may be running in a directory.

    It exits with 1 on damage. In a directory of several workers, it also checks that their stores agree.
    """

    def check() -> None:
        with reading(directory, checking=True) as job:
            # The copies of a remote are of different moments, if its job is running.
            count = job.check(of_one_moment=isinstance(directory, Path))
        click.echo(f"{directory} is sound: {checkpoints(job)}, {count:,} entries")

    exclusively(directory, check) if isinstance(directory, Path) else check()


@state.command()
@_directory
@click.argument("savepoint")
@_flow
@set_option
def savepoint(directory: Place, savepoint: str, flow: str | None) -> None:
    """Copy the last checkpoint to a folder or a URL. It must hold no records in flight, as after a clean stop.

    What was deleted or replaced is left out. Several workers become one store, and must have no unpublished output.
    """

    async def write(path: Path) -> set[str]:
        if job.layout is None:
            return write_savepoint(job.root, path, may_import=flow is not None)
        from flowlet.cluster.savepoints import save_images

        return await save_images(job.images[1:], job.layout, path, path.parent, may_import=flow is not None)

    with reporting():
        place = require_place(savepoint, "the savepoint")
    with reading(directory, flow) as job:
        _warn_of(asyncio.run(save(place, write, None, LOG)))
    click.echo(f"wrote a savepoint to {savepoint}")


@state.command()
@_directory
@_flow
@set_option
def compact(directory: Place, flow: str | None) -> None:
    """Remove what was deleted or replaced, and give the space back. Stop the job first: on a URL this fences it.

    It needs room for a copy of the store. Output that a sink has not yet confirmed stays, with whatever it holds.
    If it is cut short, run it again.
    """

    def rewrite(image: StoreImage) -> None:
        folder, compaction = image.path.parent, Compaction(image, may_import=flow is not None)
        sizes[0] += image.path.stat().st_size
        replace_store(image, folder, compaction.changes)
        sizes[1] += (folder / FILE_NAME).stat().st_size
        uncompacted.update(compaction.skipped)

    def rewrite_directory() -> None:
        with reading(directory) as job:
            if (link := read_link(job.root)) is not None:
                raise StateError(f"{directory} is a cache of {link['remote']}: compact that, and empty the directory")
            for image in job.images:
                rewrite(image)

    def rewrite_copy(folder: Path) -> None:
        with open_image(folder) as image:
            workers.extend(worker_folders(read_manifest(image).get("layout")))
            rewrite(image)

    # Each store is replaced by itself, by one that means the same. So a kill between two does no harm.
    sizes, uncompacted, workers = [0, 0], set[str](), list[str]()
    load(flow)
    if isinstance(directory, Path):
        exclusively(directory, rewrite_directory)
    else:
        from flowlet.remote import copies

        with reporting():
            asyncio.run(copies.rewrite(directory, rewrite_copy, LOG))
            for folder in workers:
                asyncio.run(copies.rewrite(directory / folder, rewrite_copy, LOG))
    _warn_of(uncompacted)
    click.echo("{:,} bytes are now {:,}".format(*sizes))


@state.command()
@click.argument("directory", type=_FOLDER)
def detach(directory: Path) -> None:
    """Cut a directory's link to its remote, so that the job can go on without one, or on a new one.

    The directory must be that of the job's last run. Never start on the old remote again. If it is cut short, run it
    again. To move a remote, you can also copy the stopped job's prefix, and start on the copy from an empty directory.
    """

    def cut() -> None:
        with reading(directory) as job:
            if not (links := {image: link for image in job.images if (link := read_link(image))}):
                raise StateError(f"{directory} has no remote")
            # The job's own store comes last. After a kill, a start is then refused until this has been run again.
            for image in reversed(links):
                replace_store(image, image.path.parent, unlinking())
        click.echo(f"{directory} is no longer a cache of {printable(next(iter(links.values()))['remote'])}")

    exclusively(directory, cut)


def _warn_of(uncompacted: set[str]) -> None:
    for step in sorted(uncompacted):
        click.echo(
            f"Warning: step {printable(step)} may still hold values that were deleted or replaced, because the classes "
            "in its state could not be loaded: pass --flow FILE, with the program that stored them. If that was run "
            "as a script and defines them itself, use job.savepoint() in it",
            err=True,
        )
