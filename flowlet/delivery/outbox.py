"""A transactional sink's output, from the moment it is encoded until it is confirmed as published."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowlet.state import codec

# At the first size, output that waits for a checkpoint asks for one. At the second, the sink stops taking more.
FORCES_CHECKPOINT_BYTES = 8 << 20
LIMIT_BYTES = 32 << 20
# Beyond this many the last one grows, so a target that is slow or was down catches up in a few transactions.
_MOST_TRANSACTIONS = 3
# A manifest lists every batch of pending output, so those of a trickle are joined into fewer.
_MOST_SMALL_BATCHES = 64
_SMALL_BATCH_BYTES = 16 << 10


@dataclass(slots=True)
class EncodedBatch:
    data: bytes
    records: int
    blob: int | None = None

    def store_once(self, put: Callable[[bytes], int]) -> int:
        """Gives its number in the store. Later checkpoints only refer to that."""
        if self.blob is None:
            self.blob = put(self.data)
        return self.blob


@dataclass
class PendingTransaction:
    """The output of one checkpoint, or of several while the target is behind."""

    checkpoint: int
    marker: str
    batches: list[EncodedBatch]
    released: bool = True
    may_grow: bool = False
    """False for one that was recovered, which the target may already have."""


class OutboxSnapshot(NamedTuple):
    position: Any
    confirmed_marker: str | None
    transactions: list[PendingTransaction]


class Outbox:
    """Owns one sink's unconfirmed output. It never waits: the sink's subtasks and its committer drive it.

    A batch is staged, cut by its subtask's barrier, sealed into that checkpoint's transaction, released once the
    checkpoint is durable (at once for an eager sink), and confirmed when the target has it. Transactions leave in
    order. None changes under the same marker once it is released.
    """

    def __init__(self) -> None:
        self.transactions: deque[PendingTransaction] = deque()
        # Of all that is here, and of what no barrier has cut.
        self.bytes = self.staged_bytes = 0
        self.limit_bytes = LIMIT_BYTES
        self.position: Any = None
        self.confirmed_marker: str | None = None
        # How many transactions have been confirmed in this run.
        self.confirmed = 0
        # Whether the position or the confirmation is newer than the last snapshot.
        self.changed = False
        self.on_staged: Callable[[], None] = lambda: None
        self.on_resized: list[Callable[[], None]] = []
        self._staged: defaultdict[int, list[EncodedBatch]] = defaultdict(list)
        self._cut: list[EncodedBatch] = []

    @property
    def full(self) -> bool:
        return self.bytes >= self.limit_bytes

    @property
    def needs_checkpoint(self) -> bool:
        return self.staged_bytes >= FORCES_CHECKPOINT_BYTES or self.full

    @property
    def due(self) -> bool:
        """Whether the oldest transaction may be published."""
        return bool(self.transactions) and self.transactions[0].released

    def stage(self, subtask: int, batch: EncodedBatch) -> None:
        self._staged[subtask].append(batch)
        self.staged_bytes += len(batch.data)
        self._resize(len(batch.data))
        self.on_staged()

    def cut(self, subtask: int | None = None) -> None:
        """What this subtask, or any, stages from now on belongs to a later checkpoint."""
        for each in sorted(self._staged) if subtask is None else [subtask]:
            self.staged_bytes -= _size(self._staged[each])
            self._cut += self._staged.pop(each)

    def seal(self, checkpoint: int, marker: str) -> None:
        """Makes a transaction of what was cut, or adds that to the one which a failed attempt has left."""
        batches, self._cut, transactions = self._cut, [], self.transactions
        if not batches:
            return
        if transactions and not transactions[-1].released and transactions[-1].checkpoint == checkpoint:
            transactions[-1].batches += batches
            return
        if len(transactions) >= _MOST_TRANSACTIONS and transactions[-1].may_grow:
            # With the new marker, a copy of the store that has the smaller transaction cannot mistake it for this one.
            batches = transactions.pop().batches + batches
        transactions.append(PendingTransaction(checkpoint, marker, batches, released=False, may_grow=True))

    def compact(self, step: str) -> Iterator[None]:
        """Joins small batches, and yields between them. The committer may be reading a transaction that is released."""
        for transaction in list(self.transactions):
            if not transaction.released and len(transaction.batches) > _MOST_SMALL_BATCHES:
                before, joined = transaction.batches, []
                for run in _runs_of_small(before):
                    joined.append(run[0] if len(run) == 1 else _joined(run, step))
                    yield
                transaction.batches = joined
                self._resize(_size(joined) - _size(before))

    def release(self, up_to: int) -> None:
        for transaction in self.transactions:
            transaction.released |= transaction.checkpoint <= up_to

    def start_at(self, position: Any) -> None:
        """The position that the sink's `open` gave, which counts only on a fresh start."""
        if self.position is None and position is not None:
            self.position, self.changed = position, True

    def confirm(self, position: Any) -> None:
        """The target has the transaction that was due."""
        transaction = self.transactions.popleft()
        self.position, self.confirmed_marker, self.changed = position, transaction.marker, True
        self.confirmed += 1
        self._resize(-_size(transaction.batches))

    def snapshot(self) -> OutboxSnapshot:
        self.changed = False
        return OutboxSnapshot(self.position, self.confirmed_marker, list(self.transactions))

    def restore(self, snapshot: OutboxSnapshot) -> None:
        self.position, self.confirmed_marker = snapshot.position, snapshot.confirmed_marker
        self.transactions += snapshot.transactions
        self._resize(sum(_size(transaction.batches) for transaction in snapshot.transactions))

    def _resize(self, change: int) -> None:
        self.bytes += change
        for listener in self.on_resized:
            listener()


def _size(batches: list[EncodedBatch]) -> int:
    return sum(len(batch.data) for batch in batches)


def _runs_of_small(batches: list[EncodedBatch]) -> Iterator[list[EncodedBatch]]:
    """In order: each large batch alone, and the small ones between them in runs that are no longer small."""
    run: list[EncodedBatch] = []
    size = 0
    for batch in batches:
        if run and max(size, len(batch.data)) >= _SMALL_BATCH_BYTES:
            yield run
            run, size = [], 0
        run.append(batch)
        size += len(batch.data)
    yield run


def _joined(batches: list[EncodedBatch], step: str) -> EncodedBatch:
    items = [item for batch in batches for item in codec.decode(batch.data, step)]
    return EncodedBatch(codec.encode(items, step, "output"), sum(batch.records for batch in batches))
