"""Bytewax, with one worker and a snapshot every second. Its performance guide advises large batches, handled whole."""

import sqlite3
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bytewax.operators as op
import bytewax.operators.windowing as win
from bytewax.connectors.files import FileSource
from bytewax.dataflow import Dataflow
from bytewax.outputs import DynamicSink, StatelessSinkPartition
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.testing import run_main
from orjson import loads

from benchmarks.bids import DELAY_MS

EPOCH = datetime.fromtimestamp(0, UTC)
MS = timedelta(milliseconds=1)
# A stateful step pays for each key in each batch, and without state the size matters little. A snapshot waits for the
# end of a batch, so sessions, where one batch takes several seconds, are spared most of theirs.
STATEFUL_BATCH, STATELESS_BATCH = 100_000, 1000


class Totals(DynamicSink, StatelessSinkPartition):
    def __init__(self, values_of, keep):
        self.values_of, self.items = values_of, [] if keep else None
        self.count = self.total = 0

    def build(self, step_id, worker_index, worker_count):
        return self

    def write_batch(self, items):
        self.count += len(items)
        self.total += sum(self.values_of(items))
        if self.items is not None:
            self.items += items


def read(flow, path, batch_size, parse):
    """One call for each batch parses it and gives it keys, which must be text."""
    lines = op.input("lines", flow, FileSource(path, batch_size=batch_size))
    return op.flat_map_batch("parse", lines, lambda batch: parse(map(loads, batch)))


def pairs_to_sink(stream, keep):
    op.output("out", stream, sink := Totals(lambda items: [item[1] for item in items], keep))
    return lambda: [(int(key), value) for key, value in sink.items]


def etl(flow, path, keep):
    def convert(bids):
        return [(bid["auction"], bid["price"] * 908 // 1000) for bid in bids if bid["price"] > 2000]

    return pairs_to_sink(read(flow, path, STATELESS_BATCH, convert), keep)


class RunningSum(op.StatefulBatchLogic):
    """The operator under `stateful_map`, without its three layers of calls and its deep copy at each snapshot."""

    def __init__(self, spent):
        self.spent = spent or 0

    def on_batch(self, prices):
        sums = []
        for price in prices:
            self.spent += price
            sums.append(self.spent)
        return sums, self.RETAIN

    def snapshot(self):
        return self.spent


def keyed(flow, path, keep):
    prices = read(flow, path, STATEFUL_BATCH, lambda bids: [(str(bid["bidder"]), bid["price"]) for bid in bids])
    return pairs_to_sink(op.stateful_batch("spend", prices, RunningSum), keep)


def windowed(flow, path, keep, key, windower, add, pad_ms=0):
    bids = read(flow, path, STATEFUL_BATCH, lambda bids: [(str(bid[key]), bid) for bid in bids])
    clock = win.EventClock(
        lambda bid: datetime.fromtimestamp(bid["ts"] / 1000, UTC),
        DELAY_MS * MS,
        # A replay: the wall clock must neither make bids late nor wake windows up.
        now_getter=lambda: EPOCH,
        to_system_utc=lambda _: None,
    )
    # Sums need no order, and sorting has a price.
    out = win.fold_window("window", bids, clock, windower, int, add, int.__add__, ordered=False)
    op.output("out", out.down, values := Totals(lambda items: [item[1][1] for item in items], keep))
    if keep:
        op.output("bounds", out.meta, bounds := Totals(lambda _: (), keep))

    def rows():
        spans = {
            (key, window): ((meta.open_time - EPOCH) // MS, (meta.close_time - EPOCH) // MS + pad_ms)
            for key, (window, meta) in bounds.items
        }
        return [(int(key), *spans[key, window], value) for key, (window, value) in values.items]

    return rows


def tumbling(flow, path, keep):
    windower = win.TumblingWindower(10_000 * MS, EPOCH)
    return windowed(flow, path, keep, "auction", windower, lambda total, bid: total + bid["price"])


def sliding(flow, path, keep):
    windower = win.SlidingWindower(10_000 * MS, 2000 * MS, EPOCH)
    return windowed(flow, path, keep, "auction", windower, lambda count, _: count + 1)


def session(flow, path, keep):
    """It merges bids that are exactly one gap apart, and ends a session at its last bid."""
    return windowed(flow, path, keep, "bidder", win.SessionWindower(4999 * MS), lambda count, _: count + 1, pad_ms=5000)


def run(job, path, rows):
    flow = Dataflow(job)
    whole_rows = globals()[job](flow, path, rows is not None)
    with tempfile.TemporaryDirectory() as directory:
        init_db_dir(Path(directory), 1)
        run_main(flow, epoch_interval=timedelta(seconds=1), recovery_config=RecoveryConfig(Path(directory)))
        [[epochs]] = sqlite3.connect(Path(directory, "part-0.sqlite3")).execute("SELECT max(commit_epoch) FROM commits")
    if rows is not None:
        rows += whole_rows()
    return epochs
