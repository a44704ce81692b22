import random
from itertools import chain

import pytest

from flowlet.core.clock import Clock
from flowlet.core.keys import groups_of_subtask, key_group, subtask_of_group
from flowlet.state.eviction import Eviction
from flowlet.state.keyed import KeyedState, recover_step
from flowlet.state.scope import Catalog, StateScope
from flowlet.state.timers import TimerTable
from flowlet.store.base import Changes
from flowlet.store.lmdb_store import LmdbStore


def subtasks(catalog, store, parallelism):
    return [
        KeyedState(StateScope(catalog, groups_of_subtask(n, parallelism), Clock(), store)) for n in range(parallelism)
    ]


def timers_of(state):
    return state.table("timers", TimerTable)


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(n, marks=pytest.mark.soak) for n in range(5, 100))])
async def test_timers_come_in_time_order_through_saves_spills_evictions_restarts_and_rescaling(seed, tmp_path):
    chance, model, changes = random.Random(seed), {}, Changes()
    store, catalog = LmdbStore.open(tmp_path, b"{}"), Catalog("step", 0)
    states = subtasks(catalog, store, 1)

    def owner(due):
        return timers_of(states[subtask_of_group(key_group(due[1]), len(states))])

    def take_first():
        firsts = [due for state in states if (due := timers_of(state).first()) is not None]
        due = min(firsts, key=lambda due: due[0])
        assert due[0] == min(time for time, _ in model)
        assert owner(due).peek(due) == model.pop(due)
        owner(due).delete(due)

    def use(times):
        for _ in range(chance.randrange(times)):
            due, action = (chance.randrange(-20, 60), chance.randrange(30)), chance.random()
            if action < 0.6:
                model[due] = chance.random()
                owner(due).put(due, model[due])
            elif action < 0.7:
                assert owner(due).get(due) == model.get(due)
            elif action < 0.85:
                model.pop(due, None)
                owner(due).delete(due)
            elif model:
                take_first()

    for _ in range(25):
        use(150)
        for state in states:
            list(state.save(changes, [timers_of(state)] if chance.random() < 0.2 else []))
        await store.write(changes)
        changes.reset()
        durable = dict(model)
        if chance.random() < 0.4:
            eviction, timers = Eviction(), timers_of(chance.choice(states))
            for _ in chain(eviction.purge(timers), eviction.evict(timers)):
                use(4)
            await store.write(eviction.changes)
            use(20)
            for _ in eviction.conclude():
                use(4)
        if chance.random() < 0.4:
            model = durable
            before, states = len(states), subtasks(catalog, store, chance.choice([1, 3]))
            list(recover_step(states, before != len(states), changes))
    while model:
        take_first()
    assert [timers_of(state).first() for state in states] == [None] * len(states)
    store.close()


def test_a_timer_that_keeps_moving_leaves_no_pile_behind():
    timers = timers_of(subtasks(Catalog("step", 0), None, 1)[0])
    timers.put((0, "stays"), None)
    for time in range(1, 20_000):
        timers.put((time % 3, "moves"), None)
        timers.delete((time % 3, "moves"))
    assert timers.first() == (0, "stays")
    assert sum(map(len, [timers._heap, *timers._later])) < 2000


@pytest.mark.parametrize("times", [3, 1000])
def test_timers_of_many_buckets_come_by_time_and_then_as_they_were_put(times, monkeypatch):
    monkeypatch.setattr("flowlet.state.timers._MOST_IN_A_BUCKET", 4)
    monkeypatch.setattr("flowlet.state.timers._TOLERATED_STALE", 2)
    chance, model = random.Random(times), {}
    timers = timers_of(subtasks(Catalog("step", 0), None, 1)[0])
    for step in range(3000):
        if not model or chance.random() < (0.75 if step % 1000 < 500 else 0.25):
            due = chance.randrange(times), chance.randrange(100)
            model[due] = None
            timers.put(due, None)
            continue
        first, time = min(model, key=lambda due: due[0]), chance.randrange(times)
        assert timers.first() == first
        expected = sorted(due for due in model if due[0] <= time)
        assert sorted(timers.all_due_by(time, 1000)) == expected
        assert timers.all_due_by(time, len(expected) - 1) is None
        del model[due := chance.choice([first, chance.choice(list(model))])]
        timers.delete(due)
        assert sum(map(len, [timers._heap, *timers._later])) == len(model) + timers._stale
