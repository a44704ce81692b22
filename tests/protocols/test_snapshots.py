import pickle

from flowlet.core.batch import Batch, Origin
from flowlet.plan.planner import ChannelId
from flowlet.runtime.channel import Channel, Signal


def channel_of(capacity):
    return Channel(ChannelId("up", "main", 0, "down", 0, 0, 0), capacity, batch_size=10)


def test_a_channel_comes_back_without_its_signals_whatever_its_credit():
    before, after = channel_of(100), channel_of(2)
    before.watermark = 3
    before.put(first := Batch(["a", "b"]))
    before.put_watermark(5)
    before.put_signal(Signal.IDLE)
    before.put(second := Batch(["c"]))
    before.put_signal(Signal.END)
    after.restore(before.snapshot())
    assert list(after.elements) == [first, 5, second]
    assert (after.watermark, after.queued, after.credit) == (3, 3, 0)


def test_a_batch_is_stored_as_built_in_values():
    data = pickle.dumps(Batch(["a"], [7], ["key"], [5], Origin("split")).to_stored())
    assert b"flowlet" not in data
    batch = Batch.from_stored(pickle.loads(data))
    assert (batch.values, batch.timestamps, batch.keys, batch.watermarks) == (["a"], [7], ["key"], [5])
    assert batch.origin.split == "split"


def test_joining_batches_leaves_their_lists_alone():
    first, second = Batch(["a"]), Batch(["b", "c"])
    joined = Batch.join([first, second])
    assert (joined.values, len(joined)) == (["a", "b", "c"], 3)
    assert (first.values, second.values) == (["a"], ["b", "c"])
