import tracemalloc
from dataclasses import dataclass

import pytest

from flowlet.core.clock import Clock
from flowlet.state.scope import Catalog, StateScope
from flowlet.state.table import StateTable
from flowlet.state.timers import TimerTable
from flowlet.store.base import Changes

SHARED = "x" * 100_000


@dataclass
class Visit:
    page: str
    times: list


VALUES = {
    "counter": lambda n: n + 1000,
    "bytes": lambda n: bytes(5000),
    "list of floats": lambda n: [n + i / 7 for i in range(100)],
    "record": lambda n: {"id": n + 1000, "name": f"user {n}", "tags": [f"{n}a", f"{n}b"], "body": "x" * (500 + n % 2)},
    "dataclass": lambda n: Visit(f"/page/{n}", [n + 0.5, n + 1.5]),
    "shared": lambda n: (n + 1000, SHARED),
}


def new_table(kind=StateTable):
    return kind(StateScope(Catalog("step", 0), range(128), Clock(), None), 0)


def allocated_by(fill):
    # Python reuses freed tuples, which would then not be counted.
    _used_up = [(n,) * size for n in range(2000) for size in (2, 3)]
    tracemalloc.start()
    try:
        fill()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [StateTable, TimerTable])
@pytest.mark.parametrize("shape", VALUES)
def test_the_estimate_is_near_the_truth_before_and_after_a_checkpoint(shape, kind):
    table = new_table(kind)

    def fill():
        for n in range(1000):
            table.put((n + 1000, f"key {n}"), VALUES[shape](n))

    truth = allocated_by(fill) + (len(SHARED) if shape == "shared" else 0)
    assert 0.6 < table.resident_bytes / truth < 1.7
    list(table.save(Changes()))
    # Each chunk of the journal has its own copy of a shared object, and so has a table that was recovered from it.
    assert 0.6 < table.resident_bytes / truth < 1.7 or shape == "shared"


def test_a_value_that_grows_in_place_is_noticed_without_a_checkpoint():
    table = new_table()
    table.put("key", [])
    list(table.save(Changes()))
    table.get("key").extend(bytes(1000 + n % 2) for n in range(1000))
    assert table.resident_bytes > 900_000


def test_one_huge_value_is_not_taken_for_the_size_of_all():
    table = new_table()
    for key in range(1000):
        table.put(key, key)
    table.put("huge", bytes(1_000_000))
    assert 1_000_000 < table.resident_bytes < 1_500_000


def test_a_value_that_contains_itself_has_a_size():
    table, value = new_table(), []
    value.append(value)
    table.put("key", value)
    assert 0 < table.resident_bytes < 1000


def test_a_huge_table_is_freed_a_piece_at_a_time():
    table = new_table()
    entries = table.changed
    entries.update(dict.fromkeys(range(60_000)))
    table.forget()
    table._scope.sweep()
    assert table.empty and 0 < len(entries) < 60_000
    while table._scope.garbage:
        table._scope.sweep()
    assert not entries
