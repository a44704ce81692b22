from itertools import permutations
from random import Random

import pytest

from flowlet.core.batch import Batch
from flowlet.plan.planner import ChannelId
from flowlet.runtime.barriers import BarrierAligner, BarrierState
from flowlet.runtime.channel import Channel, Signal
from flowlet.runtime.inputs import Inputs


def expecting(inputs, *, aligned=True):
    aligner = BarrierAligner()
    aligner.expect(inputs, aligned=aligned)
    return aligner


@pytest.mark.parametrize("order", list(permutations("abc")))
@pytest.mark.parametrize("aligned", [True, False])
def test_the_cut_comes_after_the_last_barrier_in_any_order(order, aligned):
    aligner = expecting("abc", aligned=aligned)
    for count, source in enumerate(order, 1):
        assert not aligner.reach_cut()
        assert aligner.state is BarrierState.COLLECTING
        aligner.arrive(source)
        assert aligner.paused == (set(order[:count]) if aligned else set())
    assert aligner.state is BarrierState.COMPLETE
    assert aligner.reach_cut()
    assert aligner.state is BarrierState.AT_CUT


def test_a_task_stays_at_its_cut_until_the_barrier_has_passed():
    aligner = expecting("a")
    aligner.arrive("a")
    assert [aligner.reach_cut(), aligner.reach_cut()] == [True, True]
    aligner.reset()
    assert not aligner.reach_cut()


def test_a_task_without_inputs_is_at_its_cut_at_once():
    assert expecting([]).state is BarrierState.AT_CUT


@pytest.mark.parametrize("events", range(4))
def test_a_barrier_withdrawn_in_any_state_leaves_nothing_for_the_next(events):
    aligner = expecting("ab")
    for event in [lambda: aligner.arrive("a"), lambda: aligner.arrive("b"), aligner.reach_cut][:events]:
        event()
    aligner.reset()
    assert (aligner.state, aligner.paused) == (BarrierState.IDLE, set())
    aligner.expect("ab", aligned=True)
    aligner.arrive("b")
    assert not aligner.reach_cut()
    assert aligner.paused == {"b"}


def test_events_out_of_order_are_faults():
    with pytest.raises(AssertionError):
        BarrierAligner().arrive("a")
    aligner = expecting("ab")
    with pytest.raises(AssertionError):
        aligner.expect("ab", aligned=True)
    aligner.arrive("a")
    with pytest.raises(KeyError):
        aligner.arrive("a")


def inputs_with_barriers(random, *, aligned):
    """Up to four channels, each with some records before its barrier and some after."""
    inputs = Inputs()
    for sender in range(random.randint(1, 4)):
        channel = Channel(ChannelId("up", "main", sender, "down", 0, 0, 0), capacity=100, batch_size=10)
        for _ in range(random.randint(0, 5)):
            channel.put(Batch(["before"]))
        channel.put_signal(Signal.BARRIER)
        for _ in range(random.randint(0, 5)):
            channel.put(Batch(["after"]))
        inputs.channels.append(channel)
    inputs.barriers.expect(inputs.channels, aligned=aligned)
    return inputs


def read(inputs):
    """As a task does: until it is at its cut, or has nothing left."""
    records = []
    while not inputs.barriers.reach_cut() and (channel := inputs.next_ready()):
        if isinstance(batch := channel.elements[0], Batch):
            records += batch.values
            channel.consume(batch, len(batch))
        else:
            inputs.take_control(channel)
    return records


@pytest.mark.parametrize("aligned", [True, False])
def test_a_cut_has_all_that_came_before_the_barriers_and_if_aligned_no_more(aligned):
    overtaken = 0
    for seed in range(200):
        inputs = inputs_with_barriers(Random(seed), aligned=aligned)
        queued = sum(channel.queued for channel in inputs.channels)
        in_cut = read(inputs)
        assert inputs.barriers.state is BarrierState.AT_CUT
        inputs.barriers.reset()
        later = read(inputs)
        assert "before" not in later
        assert len(in_cut) + len(later) == queued
        overtaken += "after" in in_cut
    assert (overtaken == 0) is aligned


def test_withdrawn_barriers_free_every_record():
    for seed in range(50):
        inputs = inputs_with_barriers(Random(seed), aligned=True)
        queued = sum(channel.queued for channel in inputs.channels)
        # The first channel's barrier never comes, so the others end up paused.
        inputs.channels[0].withdraw_barrier()
        records = read(inputs)
        assert inputs.barriers.paused == set(inputs.channels[1:])
        inputs.barriers.reset()
        assert len(records + read(inputs)) == queued
        assert inputs.empty
