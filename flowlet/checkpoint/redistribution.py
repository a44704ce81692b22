"""Deals the state of some stores to others, for another number of workers. A savepoint is the case of one.

Nothing may be in flight. Keyed state goes to the owner of its key group, a split's position is taken from the worker
that read it, and a sink's marker stays with its worker's number.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from flowlet.core.keys import worker_of_group
from flowlet.core.share import Share
from flowlet.core.threads import run_blocking
from flowlet.operators.assign_time import share_of_memos
from flowlet.plan.graph import RECEIVE, SEND, Divided
from flowlet.runtime.exchanges import Tally, all_empty
from flowlet.state import codec
from flowlet.state.keyed import group_finder
from flowlet.state.kinds import BroadcastTable
from flowlet.store import addresses
from flowlet.store.base import Changes, Store
from flowlet.store.image import StoreImage

from .concat import CONCAT
from .manifest import Manifest, StoredStep, StoredSubtask, at_rest, last_rewind, pending_output, read_manifest

_BYTES_AT_ONCE = 32 << 20
# What an entry costs while it waits, beyond its bytes.
_ENTRY_BYTES = 200

# A worker, an address and a value.
Entry = tuple[int, bytes, bytes]


def settled(manifests: Sequence[Manifest]) -> bool:
    """Whether the workers' checkpoints are of one flow, and nothing is on its way in or between them."""

    def meaning(manifest: Manifest) -> Any:
        steps = {name: (s["kind"], s["definition"], s.get("follows")) for name, s in manifest["steps"].items()}
        return manifest["store_id"], manifest["dropped"], manifest["migrations"], last_rewind(manifest), steps

    same = all(meaning(manifest) == meaning(manifests[0]) for manifest in manifests)
    return same and all_empty([_tally(worker, manifest) for worker, manifest in enumerate(manifests)])


def _tally(worker: int, manifest: Manifest) -> Tally | None:
    steps = manifest["steps"].items()
    if not at_rest(manifest) or any(pending_output(step) for _, step in steps):
        return None
    return Tally(
        {(name, worker, end["peer"]): end["next"] for name, step in steps for end in step.get("outgoing", ())},
        {(name, end["peer"], worker): end["next"] for name, step in steps for end in step.get("incoming", ())},
    )


class Redistribution:
    """`placement` says how each step is divided afterwards. A step that it does not name stays as it was."""

    def __init__(
        self, images: Sequence[StoreImage], before: Share, after: Share, placement: Mapping[str, Divided | None]
    ) -> None:
        self._images = images
        self._old = [read_manifest(image) for image in images]
        self._before, self._after, self._placement = before, after, placement
        self._names = [name for name, step in self._old[0]["steps"].items() if step["kind"] not in (SEND, RECEIVE)]
        common = self._old[0] | {
            "checkpoint": max(manifest["checkpoint"] for manifest in self._old),
            "time_ms": max(manifest["time_ms"] for manifest in self._old),
            "finished": all(manifest["finished"] for manifest in self._old),
            "next_step_id": len(self._names),
        }
        common.pop("worker", None)
        self._new = [common | {"steps": {}} for _ in range(after.workers)]

    async def write(self, stores: Sequence[Store]) -> list[Manifest]:
        """Writes all but the manifests, without which none of it counts."""
        entries = (entry for number, name in enumerate(self._names) for entry in self._entries(number, name))
        waiting, sizes = [Changes() for _ in stores], [0] * len(stores)

        def gather() -> bool:
            total = sum(sizes)
            for worker, address, value in entries:
                waiting[worker].put(address, value)
                sizes[worker] += len(value) + _ENTRY_BYTES
                if (total := total + len(value) + _ENTRY_BYTES) >= _BYTES_AT_ONCE:
                    return True
            return False

        while await run_blocking(gather) or any(sizes):
            fullest = sizes.index(max(sizes))
            await stores[fullest].write(waiting[fullest])
            waiting[fullest], sizes[fullest] = Changes(), 0
        return self._new

    def _entries(self, step_id: int, name: str) -> Iterator[Entry]:
        old = [(image, manifest["steps"][name]) for image, manifest in zip(self._images, self._old)]
        old, first = [(image, step) for image, step in old if step["subtasks"]], old[0][1]
        divided = self._placement.get(name, first.get("divided")) if self._after.workers > 1 else None
        tables = list(dict.fromkeys((table, kind) for _, step in old for table, kind in step["tables"]))
        subtasks = [subtask for _, step in old for subtask in step["subtasks"]]
        new: list[StoredStep] = []
        for worker, manifest in enumerate(self._new):
            step = manifest["steps"][name] = StoredStep(
                id=step_id,
                kind=first["kind"],
                definition=first["definition"],
                heads_chain=first["heads_chain"],
                tables=tables,
                subtasks=[],
                has_position=False,
                ended=all(each["ended"] for _, each in old),
                outbox=None,
            )
            if "follows" in first:
                step["follows"] = first["follows"]
            if divided:
                step["divided"] = divided
            if divided or not worker:
                # Keyed state must not see its watermark go back. Elsewhere a split must not find it ahead.
                keyed = bool(tables) and first.get("divided") != "in place"
                step["subtasks"] = _distinct(subtasks) if keyed else [_slowest(subtasks)]
                step["rescaled"] = bool(tables)
                new.append(step)
        if first["kind"] == "source":
            # Those that do not read a Concat must see how it changes too, for the watermarks of their later steps.
            is_concat = first["definition"]["connector"] == CONCAT
            yield from self._positions(name, old, [each["steps"][name] for each in self._new] if is_concat else new)
            yield from self._memos(name, old, new)
        elif first["outbox"] is not None:
            yield from _markers(name, old, new)
        yield from _keyed_state(name, old, new)

    def _positions(self, name: str, old: "Old", new: list[StoredStep]) -> Iterator[Entry]:
        """Each worker gets them all, since a source may keep something there that is no split's."""
        for worker, (image, step) in enumerate(old):
            for rest, data in _section(image, step, addresses.POSITION):
                if len(old) == 1 or self._before.owner(name, codec.decode(data, name)[0]) == worker:
                    for target, each in enumerate(new):
                        each["has_position"] = True
                        yield target, addresses.step(each["id"], addresses.POSITION) + rest, data

    def _memos(self, name: str, old: "Old", new: list[StoredStep]) -> Iterator[Entry]:
        stored = (image.get(addresses.memo(step["id"], 0)) for image, step in old)
        memos = [codec.decode(memo, name)[0] for memo in stored if memo]
        # A source that leaves its Concat has yet to name its splits anew. Each worker then lets go of the others'.
        whole = len(new) == 1 or new[0]["definition"]["connector"] == CONCAT
        for target, each in enumerate(new) if memos else ():
            own = share_of_memos(memos, lambda split: whole or self._after.owner(name, split) == target)  # noqa: B023
            yield target, addresses.memo(each["id"], 0), codec.dumps((own, {}))


Old = list[tuple[StoreImage, StoredStep]]


def _distinct(subtasks: list[StoredSubtask]) -> list[StoredSubtask]:
    return [subtask for index, subtask in enumerate(subtasks) if subtask not in subtasks[:index]]


def _slowest(subtasks: list[StoredSubtask]) -> StoredSubtask:
    watermark = min(subtask["watermark"] for subtask in subtasks)
    return StoredSubtask(
        input_watermark=watermark,
        watermark=watermark,
        output_watermark=min(subtask["output_watermark"] for subtask in subtasks),
        has_state=any(subtask["has_state"] for subtask in subtasks),
        held=[],
    )


def _section(image: StoreImage, step: StoredStep, section: bytes) -> Iterator[tuple[bytes, bytes]]:
    """With what follows the section in each address."""
    prefix = addresses.step(step["id"], section)
    return ((address.removeprefix(prefix), data) for address, data in image.scan(addresses.span_of(prefix)))


def _markers(name: str, old: Old, new: list[StoredStep]) -> Iterator[Entry]:
    """The target still has the marker of a worker that is gone, so worker 0 keeps it for when that one is back."""
    known = {rest[0]: codec.decode(data, name) for rest, data in _section(*old[0], addresses.RETIRED_SINK)}
    for worker, (image, step) in enumerate(old):
        assert step["outbox"] is not None
        position = image.get(addresses.step(step["id"], addresses.SINK_POSITION))
        known[worker] = step["outbox"]["confirmed_marker"], position
    for worker, step in enumerate(new):
        marker, position = known.pop(worker, (None, None))
        step["outbox"], step["has_position"] = {"confirmed_marker": marker, "shipments": []}, position is not None
        if position is not None:
            yield worker, addresses.step(step["id"], addresses.SINK_POSITION), position
    for worker, retired in known.items():
        yield 0, addresses.step(new[0]["id"], addresses.RETIRED_SINK) + bytes([worker]), codec.dumps(retired)


def _keyed_state(name: str, old: Old, new: list[StoredStep]) -> Iterator[Entry]:
    """A journal's chunks keep their order, but get new numbers, all as the first subtask's."""
    step_id, tables, workers, numbers = new[0]["id"], new[0]["tables"], len(new), count()
    for worker, (image, step) in enumerate(old):
        renumbered = [tables.index((table, kind)) for table, kind in step["tables"]]
        for address, data in image.scan(addresses.span_of(addresses.step(step["id"], addresses.COLD))):
            prefix = addresses.table(step_id, addresses.COLD, renumbered[addresses.table_and_time(address)[0]])
            yield worker_of_group(address[addresses.GROUP_AT], workers), prefix + address[addresses.TIME_AT :], data
        for address, data in image.scan(addresses.span_of(addresses.step(step["id"], addresses.JOURNAL))):
            table, time = addresses.table_and_time(address)
            kind = step["tables"][table][1]
            if kind == BroadcastTable.kind:
                shares = dict.fromkeys(range(workers), data) if not worker and not address[addresses.GROUP_AT] else {}
            elif workers in (1, len(old)):
                shares = {worker if workers > 1 else 0: data}
            else:
                shares = _divided_chunk(data, name, kind, workers)
            prefix = addresses.table(step_id, addresses.JOURNAL, renumbered[table]) + addresses.time(time)
            for target, share in shares.items():
                yield target, prefix + bytes([0]) + next(numbers).to_bytes(8), share


def _divided_chunk(data: bytes, step: str, kind: str, workers: int) -> dict[int, bytes]:
    (keys, values), group_of = codec.decode(data, step), group_finder(kind)
    shares: dict[int, list[int]] = {}
    for index, key in enumerate(keys):
        shares.setdefault(worker_of_group(group_of(key), workers), []).append(index)
    return {
        worker: codec.encode(([keys[i] for i in share], values and [values[i] for i in share]), step, "state")
        for worker, share in shares.items()
    }
