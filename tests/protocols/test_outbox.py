from copy import deepcopy
from itertools import count
from random import Random

import pytest

from flowlet.delivery.outbox import FORCES_CHECKPOINT_BYTES, EncodedBatch, Outbox, OutboxSnapshot, PendingTransaction
from flowlet.state import codec


def stage(outbox, *records, subtask=0):
    outbox.stage(subtask, EncodedBatch(codec.encode(list(records), "out", "output"), len(records)))


def records_of(transaction):
    return [record for batch in transaction.batches for record in codec.decode(batch.data, "out")]


def sealed(outbox, checkpoint, *records):
    stage(outbox, *records)
    outbox.cut()
    outbox.seal(checkpoint, f"m{checkpoint}")


def contents(outbox):
    return [(transaction.marker, records_of(transaction)) for transaction in outbox.transactions]


def as_stored(snapshot):
    """A store keeps no flags of a transaction."""
    transactions = [PendingTransaction(t.checkpoint, t.marker, deepcopy(t.batches)) for t in snapshot.transactions]
    return snapshot._replace(transactions=transactions)


def test_output_is_due_only_once_it_is_cut_sealed_and_released():
    outbox = Outbox()
    for event in (lambda: stage(outbox, "a"), outbox.cut, lambda: outbox.seal(1, "m1"), lambda: outbox.release(0)):
        event()
        assert not outbox.due
        assert outbox.bytes
    outbox.release(1)
    assert outbox.due
    assert contents(outbox) == [("m1", ["a"])]
    outbox.confirm("position")
    assert (outbox.due, outbox.bytes, outbox.changed) == (False, 0, True)
    assert outbox.snapshot() == OutboxSnapshot("position", "m1", [])
    assert not outbox.changed


def test_each_subtask_is_cut_by_its_own_barrier():
    outbox = Outbox()
    stage(outbox, "a", subtask=0)
    outbox.cut(0)
    stage(outbox, "after its barrier", subtask=0)
    stage(outbox, "b", subtask=1)
    outbox.cut(1)
    outbox.seal(1, "m1")
    assert contents(outbox) == [("m1", ["a", "b"])]
    assert outbox.staged_bytes


def test_a_checkpoint_without_output_makes_no_transaction():
    outbox = Outbox()
    outbox.cut()
    outbox.seal(1, "m1")
    assert contents(outbox) == []


def test_release_stops_at_its_checkpoint():
    outbox = Outbox()
    sealed(outbox, 1, "a")
    sealed(outbox, 2, "b")
    outbox.release(1)
    outbox.confirm(None)
    assert not outbox.due
    outbox.release(2)
    assert outbox.due
    assert contents(outbox) == [("m2", ["b"])]


def test_the_next_attempt_adds_to_what_a_failed_one_sealed():
    outbox = Outbox()
    sealed(outbox, 1, "a")
    stage(outbox, "b")
    outbox.cut()
    outbox.seal(1, "another marker")
    assert contents(outbox) == [("m1", ["a", "b"])]


def test_behind_a_slow_target_the_third_transaction_grows_under_a_new_marker():
    outbox = Outbox()
    for checkpoint, record in enumerate("abcd", 1):
        sealed(outbox, checkpoint, record)
        outbox.release(checkpoint)
    sealed(outbox, 5, "e")
    assert contents(outbox) == [("m1", ["a"]), ("m2", ["b"]), ("m5", ["c", "d", "e"])]
    outbox.confirm(None)
    outbox.confirm(None)
    assert not outbox.due


def test_a_recovered_transaction_is_due_and_never_grows():
    before, outbox = Outbox(), Outbox()
    for checkpoint, record in enumerate("abc", 1):
        sealed(before, checkpoint, record)
    outbox.restore(as_stored(before.snapshot()))
    assert (outbox.bytes, outbox.due) == (before.bytes, True)
    sealed(outbox, 4, "d")
    assert contents(outbox) == [("m1", ["a"]), ("m2", ["b"]), ("m3", ["c"]), ("m4", ["d"])]


def test_the_position_from_open_counts_only_on_a_fresh_start():
    outbox = Outbox()
    outbox.start_at(10)
    assert (outbox.position, outbox.changed) == (10, True)
    outbox.start_at(20)
    assert outbox.position == 10


def test_a_backlog_first_asks_for_a_checkpoint_and_then_is_full():
    outbox, states = Outbox(), []
    for checkpoint in range(1, 5):
        outbox.stage(0, EncodedBatch(bytes(FORCES_CHECKPOINT_BYTES), 1))
        assert outbox.needs_checkpoint
        outbox.cut()
        outbox.seal(checkpoint, f"m{checkpoint}")
        outbox.release(checkpoint)
        states.append((outbox.needs_checkpoint, outbox.full))
    assert states == [(False, False)] * 3 + [(True, True)]
    outbox.confirm(None)
    assert not outbox.full


@pytest.mark.parametrize("released", [False, True])
def test_a_trickle_is_joined_unless_the_target_may_be_reading_it(released):
    outbox = Outbox()
    for record in range(99):
        stage(outbox, record)
    sealed(outbox, 1, 99)
    outbox.release(1 if released else 0)
    list(outbox.compact("out"))
    [transaction] = outbox.transactions
    assert len(transaction.batches) == (100 if released else 1)
    assert records_of(transaction) == list(range(100))
    assert outbox.bytes == sum(len(batch.data) for batch in transaction.batches)


class World:
    """A source that counts, an outbox, a store, and a target that keeps the marker with its records."""

    def __init__(self):
        self.outbox, self.read = Outbox(), 0
        self.checkpoint, self.durable = 0, (0, OutboxSnapshot(None, None, []))
        self.published, self.marker, self.markers = [], None, count()

    def take_input(self):
        stage(self.outbox, self.read)
        self.read += 1

    def fail_to_checkpoint(self):
        self.outbox.cut()
        self.outbox.seal(self.checkpoint + 1, f"m{next(self.markers)}")
        list(self.outbox.compact("out"))

    def take_checkpoint(self):
        self.fail_to_checkpoint()
        self.checkpoint, self.durable = self.checkpoint + 1, (self.read, as_stored(self.outbox.snapshot()))
        self.outbox.release(self.checkpoint)

    def publish(self):
        outbox = self.outbox
        assert self.marker in [outbox.confirmed_marker, *(each.marker for each in outbox.transactions)]
        if outbox.due:
            if self.marker == outbox.confirmed_marker:
                self.published += records_of(outbox.transactions[0])
                self.marker = outbox.transactions[0].marker
            outbox.confirm(None)

    def crash(self):
        self.outbox, (self.read, snapshot) = Outbox(), self.durable
        self.outbox.restore(as_stored(snapshot))


def test_every_record_is_published_once_in_order_and_never_before_it_is_durable():
    for seed in range(300):
        random, world = Random(seed), World()
        events = [world.take_input, world.take_checkpoint, world.fail_to_checkpoint, world.publish, world.crash]
        for event in random.choices(events, [random.random() for _ in events], k=120):
            event()
            assert world.published == list(range(len(world.published))), seed
            assert len(world.published) <= world.durable[0], seed
        world.take_checkpoint()
        while world.outbox.due:
            world.publish()
        assert (world.published, world.outbox.bytes) == (list(range(world.read)), 0), seed
