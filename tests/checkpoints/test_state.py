"""StateTable against a dict, on a real store."""

import os
import shutil
from copy import deepcopy
from random import Random

import pytest

from flowlet import StateError
from flowlet.core.clock import Clock
from flowlet.core.keys import groups_of_subtask, key_group, subtask_of_group
from flowlet.state.addresses import Span, blob
from flowlet.state.changes import Changes
from flowlet.state.home import Catalog, Home
from flowlet.state.keyed import KeyedState, recover_step
from flowlet.state.store import FILE_NAME, Store
from flowlet.state.table import StateTable

KEYS = [*range(25), None, "text", b"bytes", ("a", 1.5), "long" * 200, ("long" * 200, 1)]


@pytest.fixture
def store(tmp_path):
    store = Store.open(tmp_path, b"{}")
    yield store
    store.close()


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
        homes = [Home(self.catalog, groups_of_subtask(index, width), Clock(), self.store) for index in range(width)]
        self.states = [KeyedState(home) for home in homes]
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

    def failed_checkpoint(self, spill=()):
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
                if self.random.random() < 0.1:
                    self.checkpoint()
                    if self.random.random() < 0.5:
                        self.reopen()
        assert len(found) == len(self.model) and dict(found) == self.model
        if any(self.durable_scans):
            self.checkpoint()


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.soak) for n in range(12, 300))])
def test_a_table_is_a_dict_through_checkpoints_spills_failures_restarts_and_rescaling(store, seed):
    random = Random(seed)
    step = Step(store, random)
    weights = {
        step.put: 30,
        step.delete: random.choice([5, 30]),
        step.change_in_place: 20,
        step.checkpoint: 5,
        step.failed_checkpoint: 3,
        step.spill: random.choice([0, 2]),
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


def test_rewriting_the_same_keys_does_not_grow_the_journal(store):
    step = Step(store, Random(0))
    for _ in range(100):
        for _ in range(20):
            step.put()
        step.checkpoint()
    assert len(list(store.scan(Span(b"s", b"t")))) < 20


@pytest.mark.parametrize("seed", [16, 94])
def test_a_crash_right_after_a_commit_does_not_look_like_truncation(store, monkeypatch, seed):
    """LMDB does not write last pages that one transaction both took and freed. These seeds make it happen."""

    def checked_truncate(path, size):
        assert path.stat().st_size >= store._bytes_in_use()
        truncate(path, size)

    truncate, random = os.truncate, Random(seed)
    monkeypatch.setattr(os, "truncate", checked_truncate)
    for _ in range(12):
        changes = Changes()
        for _ in range(random.randint(1, 3)):
            first, size = random.randrange(300), random.choice([None, None, 100, 1000, 5000])
            for number in range(first, first + random.randrange(300)):
                changes.delete(blob(number)) if size is None else changes.put(blob(number), bytes(size))
        store._write(changes)
        assert store.path.stat().st_size == store._bytes_in_use()


@pytest.mark.parametrize("damage", ["empty", "truncated", "checksum"])
def test_a_damaged_store_is_refused(store, tmp_path, damage):
    changes = Changes()
    changes.put(b"b", b"precious" * 5000)
    store._write(changes)
    copy = shutil.copy(tmp_path / FILE_NAME, tmp_path / "copy.mdb")
    data = copy.read_bytes()
    copy.write_bytes(
        {"empty": b"", "truncated": data[:-8192], "checksum": data.replace(b"precious", b"previous")}[damage]
    )
    with pytest.raises(StateError, match=f"{damage}.*Restore"):
        Store(copy).get(b"b")
