"""Quix Streams. The topic has the job's key already, which spares it the second topic that `group_by` would need."""

import tempfile
from uuid import uuid4

from quixstreams import Application
from quixstreams.dataframe.windows import Count, Sum
from quixstreams.sinks import BaseSink

from benchmarks.bids import DELAY_MS


class Totals(BaseSink):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.count = self.total = self.checkpoints = 0

    def add(self, value, key, timestamp, headers, topic, partition, offset):
        self.count += 1
        self.total += value[-1]
        if self.rows is not None:
            self.rows.append(value)

    def flush(self):
        self.checkpoints += 1


def etl(bids):
    return bids.filter(lambda bid: bid["price"] > 2000).apply(lambda bid: (bid["auction"], bid["price"] * 908 // 1000))


def keyed(bids):
    def spend(bid, state):
        state.set("spent", spent := state.get("spent", 0) + bid["price"])
        return bid["bidder"], spent

    return bids.apply(spend, stateful=True)


def results(window, pad_ms=0):
    """Windows close key by key, the default. Closing sessions by partition would scan every key again and again."""
    return window.final().apply(
        lambda result, key, *_: (int(key), result["start"], result["end"] + pad_ms, result["value"]), metadata=True
    )


def tumbling(bids):
    return results(bids.tumbling_window(10_000, grace_ms=DELAY_MS).agg(value=Sum("price")))


def sliding(bids):
    return results(bids.hopping_window(10_000, step_ms=2000, grace_ms=DELAY_MS).agg(value=Count()))


def session(bids):
    """It merges bids that are exactly one gap apart, and ends a session 1 ms after its last bid."""
    return results(bids.session_window(4999, grace_ms=DELAY_MS).agg(value=Count()), pad_ms=4999)


def run(job, topic, rows):
    def stop_at_the_end(name, partition, offset):
        if offset == last:
            app.stop()

    last, sink = topic["messages"] - 1, Totals(rows)
    with tempfile.TemporaryDirectory() as directory:
        # It keeps its quicker guarantee, at least once, and its changelog, without which a crash can lose state.
        app = Application(
            topic["broker"],
            consumer_group=uuid4().hex,
            auto_offset_reset="earliest",
            commit_interval=1,
            state_dir=directory,
            on_message_processed=stop_at_the_end,
            loglevel="WARNING",
            # The check for a lost broker would run after every message.
            broker_availability_timeout=0,
            # With a full queue, librdkafka would wait a second before it fetches again.
            consumer_extra_config={"fetch.queue.backoff.ms": 10},
        )
        # Its JSON deserializer is orjson.
        bids = app.dataframe(app.topic(topic["name"], timestamp_extractor=lambda bid, *_: bid["ts"]))
        globals()[job](bids).sink(sink)
        app.run()
    return sink.checkpoints
