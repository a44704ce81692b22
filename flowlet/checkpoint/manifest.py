"""The JSON document that describes a checkpoint. Everything else in the store is found through it."""

from collections.abc import Iterator
from typing import Any, Literal, NotRequired, TypedDict
from uuid import uuid4

import orjson

from flowlet.core.errors import StateError
from flowlet.plan.fills import PASSED
from flowlet.plan.graph import Divided
from flowlet.state import codec
from flowlet.store import addresses
from flowlet.store.base import Store
from flowlet.store.image import StoreImage

FORMAT = 2


class StoredBatch(TypedDict):
    blob: int
    records: int


class StoredChannel(TypedDict):
    id: list[Any]  # A ChannelId
    watermark: int
    elements: list[StoredBatch | int]


class StoredSubtask(TypedDict):
    input_watermark: int
    watermark: int
    output_watermark: int
    has_state: bool
    held: list[StoredBatch]  # Its unfinished work
    # Its processing time, if that was still held at an earlier checkpoint's.
    clock_ms: NotRequired[int]


class StoredTransaction(TypedDict):
    checkpoint: int
    marker: str
    batches: list[StoredBatch]


class StoredOutbox(TypedDict):
    confirmed_marker: str | None
    shipments: list[StoredTransaction]


class StoredEnd(TypedDict):
    """One end of an exchange. Of a sender's packets `first` up to `next` are kept. A receiver is at an entry of one."""

    peer: int
    first: NotRequired[int]
    next: int
    entry: NotRequired[int]
    watermark: int
    idle: bool
    ended: bool


class StoredStep(TypedDict):
    id: int
    kind: str
    definition: dict[str, Any]
    heads_chain: bool
    tables: list[tuple[str, str]]
    subtasks: list[StoredSubtask]
    # For a source or a sink.
    has_position: bool
    # Workers that do not read a source are given its `ended` too, so that all judge a change to the flow alike.
    # There it counts only while `has_position` is set.
    ended: bool
    outbox: StoredOutbox | None
    # How it is divided, if it runs in every worker.
    divided: NotRequired[Divided]
    # For a source of frames that reads only some columns. Records in flight may lack the others.
    columns: NotRequired[list[str]]
    # Both are under the step that sends, also in a worker that only receives.
    outgoing: NotRequired[list[StoredEnd]]
    incoming: NotRequired[list[StoredEnd]]
    # Its journals were written by the subtasks of another number of workers.
    rescaled: NotRequired[bool]
    # The steps whose state its own is made from, and the input, kind and place (in hex) of each fill from them.
    # Without `follows` it follows the same steps as before. A place is a key group and a key, or ff once all are sent.
    follows: NotRequired[list[str]]
    fills: NotRequired[list[tuple[int, Literal["stale", "rows"], str]]]
    # A start has converted its state, and the steps that follow it have yet to be filled.
    converted: NotRequired[bool]


class Layout(TypedDict):
    """Stands in the store of a job whose state is in its workers' stores."""

    workers: int
    # Names the folder of those stores.
    generation: str
    # By source, the worker of each split that was unfinished at the division.
    dealt: dict[str, dict[str, int]]
    # By step: its kind, the number of workers that run it, and the meaning of its partial results or its Concats.
    # The former is the window's definition and the name of its `migrate`. The latter are class names, nested alike.
    steps: dict[str, tuple[str, int, Any]]
    # The names in `drop_state` at the division, and those of groups' aggregates from before any worker acts on them.
    # Each stays here for as long as it stays in `drop_state`.
    dropped: list[str]
    draining: bool


class Manifest(TypedDict):
    format: int
    # Random. Savepoints and workers' stores keep it, and sinks' markers carry it.
    store_id: str
    flow: str
    checkpoint: int
    # The processing time at the cut.
    time_ms: int
    finished: bool
    next_step_id: int
    next_blob: int
    # The names in `drop_state` that have been acted on, so that a restart does not drop their new state.
    dropped: list[str]
    # By step, each `migrate` that has acted: the name of the state, or None for all, and that of the function.
    migrations: dict[str, list[list[str | None]]]
    steps: dict[str, StoredStep]
    channels: list[StoredChannel]
    # Each time that the job has been rewound to, in order, so that none acts twice.
    rewinds: NotRequired[list[int]]
    # By source, the time from which it is read since the last of them. START_OF_TIME stands for all of it.
    rewound: NotRequired[dict[str, int]]
    layout: NotRequired[Layout]
    # In the store of one of several workers: its number, and how many there are.
    worker: NotRequired[list[int]]


def processing_ms(manifest: Manifest, step: str, subtask: int) -> int:
    """The time that a subtask had reached at the cut."""
    subtasks = manifest["steps"][step]["subtasks"] if step in manifest["steps"] else []
    return subtasks[subtask].get("clock_ms", manifest["time_ms"]) if subtask < len(subtasks) else manifest["time_ms"]


def first_manifest(flow: str) -> Manifest:
    return Manifest(
        format=FORMAT,
        store_id=uuid4().hex,
        flow=flow,
        checkpoint=0,
        time_ms=0,
        finished=False,
        next_step_id=0,
        next_blob=0,
        dropped=[],
        migrations={},
        steps={},
        channels=[],
    )


def encode_manifest(manifest: Manifest) -> bytes:
    return orjson.dumps(manifest)


def read_manifest(store: Store | StoreImage) -> Manifest:
    manifest: Manifest = orjson.loads(store.require(addresses.MANIFEST))
    require_known_format(manifest["format"], store.path)
    return manifest


def require_known_format(number: int, place: object) -> None:
    if number > FORMAT:
        raise StateError(f"{place} has format {number}, and this flowlet reads up to {FORMAT}: upgrade flowlet")


def needs_its_workers(layout: Layout) -> str:
    return (
        f"the state belongs to {layout['workers']} workers. Run the job with --workers {layout['workers']}, "
        "or as a Cluster. Another number rescales it, and after --workers 1 it runs in one process again"
    )


def only_a_part(manifest: Manifest, place: object) -> str | None:
    """Why a store is not a job's state, if it is one worker's."""
    if (part := manifest.get("worker")) is None:
        return None
    return (
        f"{place} holds only the part of worker {part[0]} of {part[1]}. Give the job's own directory or remote, "
        "which has the folder `workers` in it"
    )


def was_rewound_to(manifest: Manifest, to_ms: int | None) -> bool:
    return to_ms in manifest.get("rewinds", ())


def last_rewind(manifest: Manifest) -> int | None:
    return next(reversed(manifest.get("rewinds", ())), None)


def positions_in(store: Store | StoreImage, name: str, step: StoredStep) -> Iterator[tuple[str, Any]]:
    span = addresses.span_of(addresses.step(step["id"], addresses.POSITION))
    return (codec.decode(data, name) for _, data in store.scan(span))


def batches_in(channel: StoredChannel) -> list[StoredBatch]:
    return [element for element in channel["elements"] if not isinstance(element, int)]


def unfinished_in(step: StoredStep) -> list[StoredBatch]:
    return [batch for subtask in step["subtasks"] for batch in subtask["held"]]


def pending_output(step: StoredStep) -> list[StoredBatch]:
    transactions = step["outbox"]["shipments"] if step["outbox"] else []
    return [batch for transaction in transactions for batch in transaction["batches"]]


def in_flight(manifest: Manifest) -> Iterator[StoredBatch]:
    for channel in manifest["channels"]:
        yield from batches_in(channel)
    for step in manifest["steps"].values():
        yield from unfinished_in(step)


def has_records_on_their_way(manifest: Manifest) -> bool:
    """Within the worker, or to another."""
    ends = (end for step in manifest["steps"].values() for end in step.get("outgoing", ()))
    return any(in_flight(manifest)) or any(end["first"] < end["next"] for end in ends)


def blobs_of(manifest: Manifest) -> set[int]:
    pending = (batch for step in manifest["steps"].values() for batch in pending_output(step))
    return {batch["blob"] for batch in (*in_flight(manifest), *pending)}


def at_rest(manifest: Manifest) -> bool:
    """Whether nothing is on its way: no record, no row of a fill, and no watermark with windows left to fire."""
    if any(place != PASSED.hex() for step in manifest["steps"].values() for _, _, place in step.get("fills", ())):
        return False
    subtasks = (subtask for step in manifest["steps"].values() for subtask in step["subtasks"])
    return not any(in_flight(manifest)) and all(s["input_watermark"] <= s["watermark"] for s in subtasks)
