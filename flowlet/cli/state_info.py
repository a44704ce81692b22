"""What `flowlet state info` prints."""

from collections.abc import Iterator

from flowlet.checkpoint import inspection
from flowlet.checkpoint.inspection import Part, StoredJob
from flowlet.checkpoint.manifest import Manifest, batches_in, pending_output, unfinished_in
from flowlet.core.errors import brief
from flowlet.core.times import to_datetime
from flowlet.plan.graph import RECEIVE, SEND
from flowlet.plan.planner import ChannelId
from flowlet.store.link import read_link

from .summary import columns, printable

_FIGURES = ["bytes", "in flight", "unpublished"]


def describe(job: StoredJob) -> Iterator[str]:
    manifest, several = job.parts[0].manifest, job.layout is not None
    size = sum(image.path.stat().st_size for image in job.images)
    yield f"flow {printable(manifest['flow'])}{', finished' if job.finished else ', draining' if job.draining else ''}"
    yield checkpoints(job) + ("" if several or not manifest["checkpoint"] else f" of {_time(manifest)}")
    yield f"store {manifest['store_id']}, format {manifest['format']}, {size:,} bytes"
    yield "" if (link := read_link(job.root)) is None else f"a cache of {printable(link['remote'])}\n"
    yield from columns(_step_rows(job))
    if several:
        for rows in (_exchange_rows(job), _worker_rows(job)):
            yield from ["", *columns(rows)] if rows[1:] else ()
        yield ""
    for name in job.kinds:
        for worker, split, position in job.positions(name):
            where = (split and f" in {printable(split)}") + (f" (worker {worker})" if several else "")
            yield f"position of {printable(name)}{where}: {brief(position)}"


def checkpoints(job: StoredJob) -> str:
    numbers = [part.manifest["checkpoint"] for part in job.parts]
    least, most = min(numbers), max(numbers)
    which = f"checkpoint {least}" if least == most else f"checkpoints {least} to {most}"
    return which if job.layout is None else f"{which} in {len(numbers)} worker{'s' if numbers[1:] else ''}"


def _step_rows(job: StoredJob) -> list[list[str]]:
    rows = [["step", "kind", "subtasks", *_FIGURES]]
    for name, kind in job.kinds.items():
        if kind not in (SEND, RECEIVE):
            subtasks = sum(len(part.manifest["steps"][name]["subtasks"]) for part in job.having(name))
            rows.append([printable(name), kind, *_sums([subtasks], *[_figures(part, name) for part in job.parts])])
    return rows


def _exchange_rows(job: StoredJob) -> list[list[str]]:
    """A packet counts until its receiver's checkpoint has it, and its records are in flight from then on."""
    rows = [["exchange", "packets", "bytes", "in flight"]]
    for name in (name for name, kind in job.kinds.items() if kind == SEND):
        title, sizes = name.removeprefix(f"{SEND} "), job.packet_sizes(name)
        records = sum(_figures(part, step)[1] for part in job.parts for step in (name, f"{RECEIVE} {title}"))
        rows.append([printable(title), *(f"{figure:,}" for figure in (len(sizes), sum(sizes), records))])
    return rows


def _worker_rows(job: StoredJob) -> list[list[str]]:
    rows = [["worker", "checkpoint", "taken", *_FIGURES]]
    for worker, part in enumerate(job.parts):
        figures = _sums([], *[_figures(part, name) for name in job.kinds])
        rows.append([str(worker), str(part.manifest["checkpoint"]), _time(part.manifest), *figures])
    return rows


def _figures(part: Part, name: str) -> list[int]:
    if (step := part.manifest["steps"].get(name)) is None:
        return [0] * len(_FIGURES)
    inputs = [channel for channel in part.manifest["channels"] if ChannelId(*channel["id"]).receiver == name]
    waiting = [*unfinished_in(step), *(batch for channel in inputs for batch in batches_in(channel))]
    records = (sum(batch["records"] for batch in batches) for batches in (waiting, pending_output(step)))
    return [inspection.stored_bytes(part.image, step), *records]


def _sums(first: list[int], *figures: list[int]) -> list[str]:
    return [f"{figure:,}" for figure in (*first, *map(sum, zip(*figures)))]


def _time(manifest: Manifest) -> str:
    return f"{to_datetime(manifest['time_ms']):%Y-%m-%d %H:%M:%S} UTC"
