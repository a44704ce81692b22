"""What several workers must know of each other to agree on idleness."""

import asyncio
import pickle

from flowlet import EventTime, Flow, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.batch import Batch
from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.peer import Unreachable
from flowlet.operators.assign_time import Quiet
from flowlet.plan.planner import ChannelId
from flowlet.runtime.channel import Channel, Signal
from flowlet.runtime.incoming import Incoming, IncomingSnapshot
from flowlet.runtime.inputs import InputsInTimeOrder
from flowlet.runtime.outgoing import Status
from flowlet.runtime.scheduler import Scheduler, Waker
from flowlet.testing import Harness
from tests.helpers import until


class Sender:
    def __init__(self):
        self.current_from, self.replies = 3, asyncio.Queue()

    async def call(self, method, *arguments):
        if method == "current_from":
            return self.current_from
        if (entries := await self.replies.get()) is None:
            raise Unreachable("it has died")
        return [pickle.dumps(entries)]


async def test_a_peer_is_idle_only_while_it_is_there_to_say_so():
    channel, sender = Channel(ChannelId("send", "main", 1, "receive", 0, 0, 0), 8, 8), Sender()
    incoming = Incoming(channel, 0, 1000, Waker(Scheduler()), Conditions(), None)
    incoming.restore(IncomingSnapshot(3, 0, Status(5, idle=True)))
    assert list(channel.elements) == [5]
    fetching = asyncio.create_task(incoming.fetch(sender, Clock()))
    await until(lambda: len(channel.elements) == 2)
    sender.current_from = 5
    for reply in (None, [6], ["active", 7]):
        sender.replies.put_nowait(reply)
    await until(lambda: incoming.packet == 5)
    fetching.cancel()
    assert list(channel.elements) == [5, Signal.IDLE, Signal.ACTIVE, 7]


async def test_a_watermark_follows_the_clock_only_once_every_worker_is_idle():
    flow = Flow("quiet")
    times = flow.source(IterableSource([]), time=EventTime(lambda ms: ms, unit="ms", idle_after=1), name="in")
    times.window(windows.Tumbling(1)).aggregate(agg.Count()).sink(ListSink())
    async with Harness(flow) as harness:
        [stamp] = harness.job._supervisor.run.execution.operators["in"]
        stamp.hear_of(Quiet(idle=False))
        await harness.send("in", 10_000)
        await harness.advance(60)
        stamp.hear_of(Quiet(idle=False, watermark=20_000))
        assert stamp.quiet() == Quiet(idle=True, watermark=10_000, heard=True)
        stamp.hear_of(Quiet(idle=True, watermark=20_000))
        await harness.advance(5)
        assert stamp.outputs.watermark == 25_000


def test_a_workers_own_records_wait_for_those_of_a_peer_that_is_behind():
    inputs = InputsInTimeOrder(0)
    own, peers = inputs.channels = [Channel(ChannelId("send", "main", n, "receive", 0, 0, 0), 4, 1) for n in range(2)]
    own.watermark, peers.watermark = 20, 10
    own.put(Batch([1]))
    assert inputs.next_ready() is None
    inputs.hurry("a stop", True)
    assert inputs.next_ready() is own
    inputs.hurry("a stop", False)
    peers.put(batch := Batch([2]))
    assert inputs.next_ready() is peers
    peers.consume(batch, 1)
    own.put(Batch([3, 4, 5]))
    assert inputs.next_ready() is own
