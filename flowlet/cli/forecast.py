"""`flowlet plan --state`."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from flowlet.checkpoint.forecast import Outcome
from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.savepoints import require_whole
from flowlet.cluster.forecast import Start, forecast_job
from flowlet.core.errors import StateError
from flowlet.core.masking import mask_text
from flowlet.core.options import Place, Url
from flowlet.store.image import open_image
from flowlet.store.link import needs_its_remote, read_link
from flowlet.store.lmdb_file import FILE_NAME

from .state_info import checkpoints
from .stored import reading, reporting
from .summary import printable


def print_forecast(
    start: Start, state: Place | None, remote: Url | None, savepoint: Place | None, must_exist: bool, clean_stop: bool
) -> None:
    """Exits with 1 if the start would be refused."""
    with reporting():
        home = _home(start.graph.name, state, remote, savepoint is not None)
    if (place := home or savepoint) is None:
        if must_exist:
            raise click.ClickException(f"{remote or state} has no checkpoint, and --must-exist forbids such a start")
        click.echo(f"{remote or state} has no checkpoint, so every step starts empty")
        return
    with reading(place) as job:
        if home is None:
            require_whole(job.root, place)
        outcomes = forecast_job(job, start, clean_stop=clean_stop)
        if home is not None and savepoint is not None:
            outcomes.append(Outcome("", "note", f"the savepoint is not used, because {home} has a checkpoint", True))
        click.echo(f"flow {printable(start.graph.name)}, from {checkpoints(job)} in {place}")
        click.echo(mask_text("\n".join(_lines(outcomes))))
        if not (refusals := sum(each.action == "refuse" for each in outcomes)):
            click.echo("The start would be accepted.")
            return
        click.echo(f"The start would be refused, for {refusals} reason{'s' * (refusals > 1)}.")
        if not clean_stop and all(each.action != "refuse" for each in forecast_job(job, start, clean_stop=True)):
            click.echo("It would be accepted after a clean stop, which --clean-stop assumes.")
    raise SystemExit(1)


def _home(flow: str, state: Place | None, remote: Url | None, has_savepoint: bool) -> Place | None:
    """Where the job's last checkpoint is, if it has one."""
    if state is not None and not isinstance(state, Path):
        return state
    has_store = state is not None and (state / FILE_NAME).exists()
    if remote is not None:
        from flowlet.remote.contents import survey
        from flowlet.remote.folder import Folder, folder_behind
        from flowlet.remote.opening import as_state_error, name_of, open_bucket
        from flowlet.remote.start import needs_download

        missing = (folder := folder_behind(remote)) is not None and not folder.exists()  # A start makes it.
        with as_state_error(), TemporaryDirectory(prefix="flowlet-") as empty:
            bucket = Folder(Path(empty), name_of(remote)) if missing else open_bucket(remote, writing=False)
            found = asyncio.run(survey(bucket))
            needs_download(found, flow, state or Path(empty), has_savepoint)  # For what it refuses.
        if found.checkpoint:
            return remote
    if state is None or not has_store:
        if state is not None and (state / f"{FILE_NAME}-lock").exists():
            raise StateError(f"{FILE_NAME} has been removed from {state}")
        return None
    with open_image(state) as image:
        if remote is None and (link := read_link(image)):
            raise StateError(needs_its_remote(state, link))
        return state if read_manifest(image)["checkpoint"] else None


def _lines(outcomes: list[Outcome]) -> Iterator[str]:
    """A step's lines stand together, and those about the whole job last. A plain one gives way to any other."""
    order = {step: rank for rank, step in enumerate(dict.fromkeys(each.step for each in outcomes if each.step))}
    others = Counter(each.step for each in outcomes if each.action not in ("keep", "new", "note"))
    width = max((len(printable(step)) for step in order), default=0)
    for each in sorted(outcomes, key=lambda each: order.get(each.step, len(order))):
        if each.action not in ("keep", "new") or each.warns or not others[each.step]:
            step = f"{printable(each.step):{width}}  " if each.step else ""
            yield f"  {each.action:7}  {step}{'warning: ' * each.warns}{each.reason}".rstrip()
