"""PyFlink's DataStream API, with the logic in Python functions.

Each value that crosses between Python and the JVM costs, so records are short tuples of declared types. Parsing lines
with orjson is quicker than taking rows from the JVM's JSON reader.
"""

from operator import itemgetter

from orjson import loads
from pyflink.common import Duration, Time, Types, WatermarkStrategy
from pyflink.common.watermark_strategy import TimestampAssigner
from pyflink.datastream import AggregateFunction, MapFunction, WindowFunction
from pyflink.datastream.connectors.file_system import FileSource, StreamFormat
from pyflink.datastream.state import ValueStateDescriptor
from pyflink.datastream.window import EventTimeSessionWindows, SlidingEventTimeWindows, TumblingEventTimeWindows

from benchmarks.bids import DELAY_MS
from benchmarks.race.jobs.flink import run_table


def numbers(count):
    return Types.TUPLE([Types.LONG()] * count)


def fields(lines, *names):
    pick = itemgetter(*names)
    return lines.map(lambda line: pick(loads(line)), numbers(len(names)))


def etl(lines):
    def convert(line):
        if (bid := loads(line))["price"] > 2000:
            yield bid["auction"], bid["price"] * 908 // 1000

    return lines.flat_map(convert, numbers(2))


class Spend(MapFunction):
    def open(self, context):
        self.spent = context.get_state(ValueStateDescriptor("spent", Types.LONG()))

    def map(self, bid):
        self.spent.update(spent := (self.spent.value() or 0) + bid[1])
        return bid[0], spent


def keyed(lines):
    return fields(lines, "bidder", "price").key_by(lambda bid: bid[0], Types.LONG()).map(Spend(), numbers(2))


class Count(AggregateFunction):
    def create_accumulator(self):
        return 0

    def add(self, bid, count):
        return count + 1

    def get_result(self, count):
        return count

    def merge(self, count, other):
        return count + other


class Sum(Count):
    def add(self, bid, total):
        return total + bid[1]


class WithBounds(WindowFunction):
    def __init__(self, pad_ms):
        self.pad_ms = pad_ms

    def apply(self, key, window, values):
        return [(key, window.start, window.end + self.pad_ms, value) for value in values]


class BidTime(TimestampAssigner):
    def extract_timestamp(self, bid, _):
        return bid[2]


def timed(lines, key):
    watermarks = WatermarkStrategy.for_bounded_out_of_orderness(Duration.of_millis(DELAY_MS))
    return fields(lines, key, "price", "ts").assign_timestamps_and_watermarks(
        watermarks.with_timestamp_assigner(BidTime())
    )


def windowed(bids, assigner, aggregate, pad_ms=0):
    """Declared types keep keys, state and output from being pickled."""
    windows = bids.key_by(lambda bid: bid[0], Types.LONG()).window(assigner)
    return windows.aggregate(aggregate, WithBounds(pad_ms), accumulator_type=Types.LONG(), output_type=numbers(4))


def tumbling(lines):
    return windowed(timed(lines, "auction"), TumblingEventTimeWindows.of(Time.seconds(10)), Sum())


def sliding(lines):
    return windowed(timed(lines, "auction"), SlidingEventTimeWindows.of(Time.seconds(10), Time.seconds(2)), Count())


def session(lines):
    """Flink merges bids that are exactly one gap apart, so its gap is 1 ms shorter."""
    return windowed(
        timed(lines, "bidder"), EventTimeSessionWindows.with_gap(Time.milliseconds(4999)), Count(), pad_ms=1
    )


def run(job, path, rows):
    def build(streams, tables):
        source = FileSource.for_record_stream_format(StreamFormat.text_line_format(), path).build()
        lines = streams.from_source(source, WatermarkStrategy.no_watermarks(), "lines", Types.STRING())
        return tables.from_data_stream(globals()[job](lines))

    # Python runs inside the JVM, as its docs advise for speed. The other mode's servers cannot be kept to loopback.
    return run_table(build, rows, **{"python.execution-mode": "thread"})
