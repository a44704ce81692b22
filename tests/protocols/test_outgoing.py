import pickle

import pytest

from flowlet import StateError
from flowlet.core.batch import Batch
from flowlet.runtime.channel import Signal
from flowlet.runtime.exchanges import Tally, all_empty
from flowlet.runtime.outgoing import Outgoing


class End(Outgoing):
    def __init__(self, limit=10_000, checkpointing=True):
        self.demands = []
        super().__init__("send", 8, limit, (lambda: self.demands.append(1)) if checkpointing else None, lambda: None)

    def checkpoint(self, number):
        self.cut()
        self.seal(number)
        self.release(number)

    def entries(self, number=0):
        entries = [entry for packet in self.packets_from(number) for entry in pickle.loads(packet)]
        return [pickle.loads(entry)[0] if isinstance(entry, bytes) else entry for entry in entries]


def test_a_peer_sees_only_what_a_durable_checkpoint_has_cut():
    end = End()
    end.put(Batch([1]))
    end.cut()
    end.put(Batch([2]))
    end.seal(1)
    assert not end.has(0) and end.entries() == []
    end.release(1)
    assert end.has(0) and end.entries() == [[1]]


def test_a_packet_can_be_fetched_again_until_it_is_acknowledged():
    end = End()
    for number in (1, 2):
        end.put(Batch([number]))
        end.checkpoint(number)
    assert end.entries() == end.entries() == [[1], [2]]
    for repeated_or_late in (1, 1, 0):
        end.acknowledge(repeated_or_late)
    assert (end.first, end.entries(1)) == (1, [[2]])
    end.acknowledge(2)
    assert end.empty and not end.bytes


def test_the_packet_of_a_failed_attempt_leaves_with_the_next():
    end = End()
    end.put(Batch([1]))
    end.cut()
    end.seal(1)
    end.put(Batch([2]))
    end.checkpoint(1)
    assert end.entries() == [[1], [2]]


def test_only_news_is_sent_and_no_barrier():
    end = End()
    for watermark in (5, 7, 6):
        end.put_watermark(watermark)
    for signal in (Signal.BARRIER, Signal.ACTIVE, Signal.IDLE, Signal.IDLE, Signal.END, Signal.END):
        end.put_signal(signal)
    assert len(end.demands) == 1
    end.checkpoint(1)
    assert end.entries() == [7, "idle", "end"]
    with pytest.raises(StateError, match="its input has ended"):
        end.put(Batch([1]))


def test_credit_returns_with_the_acknowledgement():
    end, woken = End(limit=1), []
    end.wake_senders.append(lambda: woken.append(1))
    end.put(Batch([1]))
    end.checkpoint(1)
    assert (end.credit, end.demands, woken) == (0, [1], [])
    end.acknowledge(1)
    assert (end.credit, woken) == (8, [1])


def test_a_restart_keeps_the_numbers_and_takes_idleness_back():
    end, restored = End(), End()
    end.put_watermark(5)
    end.checkpoint(1)
    end.acknowledge(1)
    end.put_signal(Signal.IDLE)
    end.checkpoint(2)
    end.put(Batch(["lost"]))
    restored.restore(end.snapshot())
    restored.put_watermark(5)
    restored.checkpoint(3)
    assert restored.entries(1) == ["idle", "active"]


def test_without_checkpoints_a_fetch_takes_what_is_there():
    end = End(checkpointing=False)
    end.put(Batch([1]))
    assert end.has(0) and end.entries() == [[1]] and not end.has(1)


def test_the_exchanges_are_empty_only_if_every_route_adds_up():
    there, back = ("send", 0, 1), ("send", 1, 0)
    assert all_empty([Tally({there: 2}, {back: 0}), Tally({}, {there: 2})])
    assert not all_empty([Tally({there: 2}, {back: 2}), Tally({back: 1}, {there: 1})])
    assert not all_empty([Tally({}, {}), None])
