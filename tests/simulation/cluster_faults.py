"""Faults that test_teeth.py plants in exchanges and in rescaling. Each is given the method that it replaces."""

from flowlet.checkpoint import redistribution
from flowlet.checkpoint.redistribution import Redistribution
from flowlet.core.share import Share
from flowlet.operators.windows.partials import PartialsBySlice
from flowlet.runtime.incoming import Incoming
from flowlet.runtime.outgoing import Outgoing
from flowlet.store import addresses


def packet_served_before_it_is_durable(seal, end, checkpoint):
    seal(end, checkpoint)
    end.release(checkpoint)
    end._on_staged()


def packet_acknowledged_before_its_checkpoint(seal, end, checkpoint, packet):
    seal(end, checkpoint, packet)
    end.release(checkpoint)
    end._conditions.notify()


def half_a_packet_taken_again(restore, end, snapshot):
    restore(end, snapshot._replace(entry=0))


def full_exchange_demands_no_checkpoint(stage, end, entry, size):
    demand, end._demand = end._demand, end._demand and (lambda: None)
    stage(end, entry, size)
    end._demand = demand


def partials_held_over_a_checkpoint(flush, operator):
    pass


def watermark_overtakes_partials(advance, operator, watermark, limit):
    return super(PartialsBySlice, operator).advance(watermark, limit)


def stale_position_from_another_worker(positions, dealing, name, old, new):
    owner, dealing._before = dealing._before, Share()
    yield from positions(dealing, name, old, new)
    dealing._before = owner


def retired_marker_dropped(markers, name, old, new):
    retired = addresses.step(new[0]["id"], addresses.RETIRED_SINK)
    return (entry for entry in markers(name, old, new) if not entry[1].startswith(retired))


def state_stays_with_the_first_worker(divided_chunk, data, step, kind, workers):
    return {0: data}


CAUGHT_SOON = [
    (Redistribution, "_positions", stale_position_from_another_worker),
]
CAUGHT_SLOWLY = [
    (Incoming, "restore", half_a_packet_taken_again),
    (Incoming, "seal", packet_acknowledged_before_its_checkpoint),
    (Outgoing, "seal", packet_served_before_it_is_durable),
    (Outgoing, "_stage", full_exchange_demands_no_checkpoint),
    (PartialsBySlice, "advance", watermark_overtakes_partials),
    (redistribution, "_divided_chunk", state_stays_with_the_first_worker),
    (PartialsBySlice, "flush", partials_held_over_a_checkpoint),
    (redistribution, "_markers", retired_marker_dropped),
]
