"""StateTable against a dict, on a real store."""

import shutil
from copy import deepcopy
from itertools import chain, islice
from random import Random

import pytest

from flowlet import StateError
from flowlet.core.clock import Clock
from flowlet.core.keys import groups_of_subtask, key_group, subtask_of_group
from flowlet.state.eviction import Eviction
from flowlet.state.keyed import KeyedState, recover_step
from flowlet.state.scope import Catalog, StateScope
from flowlet.state.table import StateTable
from flowlet.store.addresses import Span, blob
from flowlet.store.base import Changes
from flowlet.store.lmdb_file import FILE_NAME, bytes_in_use
from flowlet.store.lmdb_store import LmdbStore

KEYS = [*range(25), None, "text", b"bytes", ("a", 1.5), "long" * 200, ("long" * 200, 1)]


@pytest.fixture
def store(tmp_path):
    store = LmdbStore.open(tmp_path, b"{}")
    yield store
    store.close()


class SlowClock(Clock):
    """Work goes one entry at a time, so that anything can come between two entries."""

    seconds = 0

    def stopwatch(self):
        self.seconds += 1
        return self.seconds


class Step:
    """A step's subtasks, and the dict that they must agree with."""

    def __init__(self, store, random):
        self.store, self.random = store, random
        self.catalog = Catalog("step", 0)
        self.durable, self.durable_width, self.durable_scans = {}, 1, [{}]
        self.reopen()

    def reopen(self, width=None):
        width = width or self.durable_width
        self.model, self.changes = deepcopy(self.durable), Changes()
        self.eviction, self.moving, self.written = Eviction(), iter(()), False
        scopes = [
            StateScope(self.catalog, groups_of_subtask(index, width), SlowClock(), self.store) for index in range(width)
        ]
        self.states = [KeyedState(scope) for scope in scopes]
        list(recover_step(self.states, width != self.durable_width, self.changes))
        for state, scans in zip(self.states, self.durable_scans):
            state.resume_scans(scans)

    def rescale(self):
        self.reopen(self.random.randint(1, 4))

    def pick(self):
        key = self.random.choice(KEYS)
        return key, self.states[subtask_of_group(key_group(key), len(self.states))].table("t", StateTable)

    def put(self):
        key, table = self.pick()
        self.model[key] = [self.random.random()]
        table.put(key, self.model[key].copy())

    def delete(self):
        key, table = self.pick()
        self.model.pop(key, None)
        table.delete(key)

    def change_in_place(self):
        key, table = self.pick()
        if self.random.random() < 0.5:
            table.load([key])
        assert table.peek(key) == self.model.get(key)
        if key in self.model:
            table.get(key).append(0)
            self.model[key].append(0)

    def load(self):
        key, table = self.pick()
        table.load([key, *(other for other in KEYS if key_group(other) in table._scope.groups and self.chance(0.3))])

    def chance(self, share):
        return self.random.random() < share

    def plan_move(self):
        table = self.pick()[1]
        self.finish_move()
        self.moving = chain(*(work(table) for work in (self.eviction.purge, self.eviction.evict) if self.chance(0.8)))

    def advance_move(self):
        """One stage of a transaction, after which the table is used again."""
        if self.changes:
            return
        if self.written:
            self.finish_move()
        elif self.chance(0.6):
            list(islice(self.moving, self.random.randrange(25)))
        elif self.chance(0.1):
            self.eviction, self.moving = Eviction(), iter(())  # The write has failed.
        else:
            self.store._write(self.eviction.changes)
            self.written = True

    def finish_move(self):
        if self.eviction.changes and not self.written:
            self.store._write(self.eviction.changes)
        list(self.eviction.conclude())
        self.written = False

    def failed_checkpoint(self, spill=()):
        self.finish_move()
        for state in self.states:
            list(state.save(self.changes, spill))

    def checkpoint(self, spill=()):
        self.failed_checkpoint(spill)
        self.store._write(self.changes)
        self.changes.reset()
        self.durable, self.durable_width = deepcopy(self.model), len(self.states)
        self.durable_scans = [state.scan_positions() for state in self.states]

    def spill(self):
        tables = [self.pick()[1]]
        if self.random.random() < 0.3:
            self.failed_checkpoint(tables)
        self.checkpoint(tables)

    def scan(self):
        found = []
        for index in range(len(self.states)):
            complete = False
            while not complete:
                entries, complete = self.states[index].table("t", StateTable).scan(self.random.randint(1, 9))
                found += entries
                self.advance_move()
                if self.random.random() < 0.1:
                    self.checkpoint()
                    if self.random.random() < 0.5:
                        self.reopen()
        assert len(found) == len(self.model) and dict(found) == self.model
        if any(self.durable_scans):
            self.checkpoint()


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.soak) for n in range(12, 300))])
def test_a_table_is_a_dict_through_checkpoints_spills_evictions_failures_restarts_and_rescaling(store, seed):
    random = Random(seed)
    step = Step(store, random)
    weights = {
        step.put: 30,
        step.delete: random.choice([5, 30]),
        step.change_in_place: 20,
        step.checkpoint: 5,
        step.failed_checkpoint: 3,
        step.spill: random.choice([0, 2]),
        step.load: 3,
        step.plan_move: 4,
        step.advance_move: random.choice([0, 30, 30]),
        step.scan: 2,
        step.reopen: 2,
        step.rescale: 1,
    }
    for action in random.choices(list(weights), list(weights.values()), k=600):
        action()
    step.scan()
    for state in step.states:
        for key in KEYS:
            state.table("t", StateTable).delete(key)
    step.checkpoint([table for state in step.states for table in state.tables.values()])
    assert store.page(Span(b"s", b"t"), 1) == []


def test_a_table_whose_keys_have_all_gone_leaves_nothing_on_disk_and_stops_looking_there(store):
    step = Step(store, Random(0))
    table = step.pick()[1]

    def checkpoint_and(work):
        step.checkpoint()
        list(work(table))
        step.finish_move()
        step.checkpoint()

    for key in KEYS:
        table.put(key, 1)
    checkpoint_and(step.eviction.evict)
    assert table.on_disk and table.resident_bytes == 0 and len(list(store.scan(Span(b"s", b"t")))) == len(KEYS)
    for key in KEYS:
        table.delete(key)
    checkpoint_and(step.eviction.purge)
    assert table.empty and table.resident_bytes == 0 and store.page(Span(b"s", b"t"), 1) == []


def evicted_in_part(store, slices=None):
    step = Step(store, Random(0))
    table = step.pick()[1]
    for key in KEYS:
        step.model[key] = table.changed[key] = [0]
    step.checkpoint()
    list(islice(step.eviction.evict(table), slices))
    step.finish_move()
    step.checkpoint()
    return step, table


def test_a_scan_that_begins_in_the_middle_of_an_eviction_goes_on_after_a_restart(store):
    step, table = evicted_in_part(store, len(KEYS) + 5)
    found, complete = table.scan(3)
    assert table.saved and found
    step.checkpoint()
    step.reopen()
    while not complete:
        entries, complete = step.pick()[1].scan(3)
        found += entries
    assert len(found) == len(KEYS) and dict(found) == step.model


def test_a_deletion_that_no_checkpoint_has_stored_is_not_purged(store):
    step, table = evicted_in_part(store)
    table.delete("text")
    list(step.eviction.purge(table))
    step.finish_move()
    step.reopen()
    assert step.pick()[1].peek("text") == [0]


def test_rewriting_the_same_keys_does_not_grow_the_journal(store):
    step = Step(store, Random(0))
    for _ in range(100):
        for _ in range(20):
            step.put()
        step.checkpoint()
    assert len(list(store.scan(Span(b"s", b"t")))) < 3 * len(KEYS)


@pytest.mark.parametrize("seed", [16, 94])
def test_a_crash_right_after_a_commit_does_not_look_like_truncation(store, monkeypatch, seed):
    """LMDB does not write last pages that one transaction both took and freed. These seeds make it happen."""

    def checked_commit(changes):
        commit(changes)
        assert store.path.stat().st_size >= bytes_in_use(store._env)

    commit, random = store._commit, Random(seed)
    monkeypatch.setattr(store, "_commit", checked_commit)
    for _ in range(12):
        changes = Changes()
        for _ in range(random.randint(1, 3)):
            first, size = random.randrange(300), random.choice([None, None, 100, 1000, 5000])
            for number in range(first, first + random.randrange(300)):
                changes.delete(blob(number)) if size is None else changes.put(blob(number), bytes(size))
        store._write(changes)
    in_use = bytes_in_use(store._env)
    store.close()
    assert store.path.stat().st_size == in_use


@pytest.mark.parametrize("damage", ["empty", "truncated", "checksum"])
def test_a_damaged_store_is_refused(store, tmp_path, damage):
    changes = Changes()
    changes.put(b"b", b"precious" * 5000)
    store._write(changes)
    copy = shutil.copy(tmp_path / FILE_NAME, tmp_path / "copy.mdb")
    data = copy.read_bytes()[: bytes_in_use(store._env)]
    copy.write_bytes(
        {"empty": b"", "truncated": data[:-8192], "checksum": data.replace(b"precious", b"previous")}[damage]
    )
    with pytest.raises(StateError, match=f"{damage}.*Restore"):
        LmdbStore(copy).get(b"b")
