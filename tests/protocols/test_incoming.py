from random import Random

from flowlet.core.batch import Batch
from flowlet.core.conditions import Conditions
from flowlet.plan.planner import ChannelId
from flowlet.runtime.channel import Channel, Signal
from flowlet.runtime.incoming import Incoming, joined
from flowlet.runtime.scheduler import Scheduler, Waker
from tests.protocols.test_outgoing import End


def shown(elements):
    return [each.values if isinstance(each, Batch) else each for each in elements]


def as_seen(elements):
    """Each record with its columns and the watermark before it, and then the last watermark."""
    seen, watermark = [], -1
    for element in elements:
        if isinstance(element, int):
            watermark = max(watermark, element)
            continue
        for at in range(len(element)):
            *row, before = [column and column[at] for column in element.columns]
            seen.append((*row, watermark := max(watermark, before or -1)))
    return seen, watermark


def packet_of(*elements):
    end = End(limit=1 << 30)
    for element in elements:
        {Batch: end.put, int: end.put_watermark, Signal: end.put_signal}[type(element)](element)
    end.checkpoint(1)
    return end.packets_from(0)[0]


def receiving_end(demand=None):
    channel = Channel(ChannelId("send", "main", 1, "receive", 0, 0, 0), 1000, 1000)
    return Incoming(channel, 0, 1000, Waker(Scheduler()), Conditions(), demand)


async def admitted(*elements):
    await (incoming := receiving_end())._admit(packet_of(*elements))
    return shown(incoming.channel.elements), incoming.snapshot()


def test_joining_changes_nothing_that_a_step_can_see():
    random, elements = Random(1), []
    for time in range(1, 3000, 3):
        if random.random() < 0.5:
            elements.append(time + random.randrange(3))
        values = [time, time + 1]
        columns = [None if random.random() < 0.1 else [each + random.randrange(2) for each in values] for _ in range(3)]
        elements.append(Batch(values, *columns))
    result = list(joined(elements))
    assert as_seen(result) == as_seen(elements) and len(result) < len(elements)
    assert all(each.watermarks == sorted(each.watermarks) for each in result if getattr(each, "watermarks", None))


async def test_small_pieces_arrive_as_one_batch_with_their_last_watermark():
    first, second = Batch(["a"], [9], None, [1]), Batch(["b"], [9], None, [5])
    elements, position = await admitted(first, 5, second, 7, Signal.END)
    assert elements == [["a", "b"], 7, Signal.END]
    assert (position.packet, position.entry, position.status.watermark) == (1, 0, 7)


async def test_a_watermark_that_no_column_repeats_stays_between_its_pieces():
    assert (await admitted(Batch([1]), Batch([2]), 5, Batch([3])))[0] == [[1, 2], 5, [3]]


async def test_large_pieces_are_not_joined():
    first, second = [bytes(20_000)], [bytes(20_001)]
    assert (await admitted(Batch(first), Batch(second)))[0] == [first, second]


async def test_snapshots_that_never_became_durable_do_not_put_off_the_demand_for_a_checkpoint():
    demands = []
    incoming = receiving_end(lambda: demands.append(incoming.packet))
    for _ in range(6):
        await incoming._admit(packet_of(Batch([bytes(150)])))
        incoming.snapshot()
    assert demands == [3, 6]
