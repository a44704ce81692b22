import logging
import pickle
from collections import Counter

import pytest

from flowlet import Chunk, EventTime, Flow, Job, Retry, Sink, StepError, TransactionalSink, agg, windows
from flowlet.connectors.memory import IterableSource
from tests.helpers import Scripted

from .flows import collect, own_time, start, through

RECORDS = list(range(60))
BAD = [0, 30, 31, 59]
GOOD = [n for n in RECORDS if n not in BAD]
MINUTE = windows.Tumbling(60)


class Listing(agg.Aggregator):
    def __init__(self, fn):
        self.fn = fn

    def create(self):
        return []

    def add(self, accumulator, record):
        return [*accumulator, self.fn(record)]

    def result(self, accumulator):
        return accumulator


class WithProperty:
    def __init__(self, n, fn):
        self.n, self.fn = n, fn

    @property
    def value(self):
        return self.fn(self.n)

    def __eq__(self, other):
        return self.n == other


def halfway(fn):
    def expand(n):
        yield n
        fn(n)

    return expand


# Each passes on the records for which `fn`, the identity, does not raise.
STEPS = {
    "map": lambda s, fn, **o: s.map(fn, **o),
    "property": lambda s, fn, **o: s.map(lambda n: WithProperty(n, fn)).map("value", **o),
    "filter": lambda s, fn, **o: s.filter(lambda n: fn(n) >= 0, **o),
    "flat_map": lambda s, fn, **o: s.flat_map(lambda n: [fn(n)], **o),
    "key_by": lambda s, fn, **o: s.key_by(fn, **o),
    "partition_by": lambda s, fn, **o: s.partition_by(fn, **o),
    "split": lambda s, fn, **o: s.split(lambda n: fn(n) >= 0, [True], **o)[True],
    "stateful_map": lambda s, fn, **o: s.key_by(lambda n: n % 3).stateful_map(lambda _, n: (n, fn(n)), **o),
    "assign_time": lambda s, fn, **o: s.assign_time(EventTime(fn, unit="ms"), **o),
    "aggregator": lambda s, fn, **o: s.window(MINUTE).aggregate(Listing(fn), **o).flat_map("value"),
}


def failing_on(bad, kind, calls):
    def fn(n):
        calls.append(n)
        if n in bad:
            raise kind(f"bad {n}")
        return n

    return fn


@pytest.mark.parametrize("kind", [ValueError, StopIteration])
@pytest.mark.parametrize("step", STEPS)
async def test_a_failure_is_one_step_error(step, kind):
    calls = []
    with pytest.raises(StepError) as caught:
        await through(RECORDS, lambda s: STEPS[step](s, failing_on([30], kind, calls), name="it"), own_time())
    assert (caught.value.step, caught.value.record, type(caught.value.__cause__)) == ("it", 30, kind)
    assert str(caught.value).endswith(f"{kind.__name__}: bad 30")
    assert calls == RECORDS[:31]


@pytest.mark.parametrize("kind", [ValueError, StopIteration])
@pytest.mark.parametrize("on_error", ["skip", "dead_letter"])
@pytest.mark.parametrize("step", [*STEPS, "source"])
async def test_neighbours_of_a_failure_go_on_and_run_once(step, on_error, kind, caplog):
    calls, options = [], {"name": "it", "on_error": on_error}
    fn = failing_on(BAD, kind, calls)
    if step == "source":
        flow, stream = start(RECORDS, time=EventTime(fn, unit="ms"), **options)
    else:
        flow, stream = start(RECORDS, time=own_time())
        stream = STEPS[step](stream, fn, **options)
    out, dead = collect(stream), collect(flow.dead_letters)
    async with Job(flow) as job:
        await job.wait()
    assert (out, calls) == (GOOD, RECORDS)
    letters = [("it", n, kind.__name__, f"bad {n}") for n in BAD if on_error == "dead_letter"]
    assert [(f.step, f.record, f.error.type, f.error.message) for f in dead] == letters
    metrics = job.metrics().steps["it"]
    assert (metrics.failed, metrics.dead_lettered) == (len(BAD), len(letters))
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


async def test_an_untimed_filter_skips_a_record_whose_answer_has_no_truth():
    class Undecided:
        def __bool__(self):
            raise ValueError

    assert await through(RECORDS, lambda s: s.filter(lambda n: n in GOOD or Undecided(), on_error="skip")) == GOOD


async def test_an_expansion_that_fails_halfway_emits_nothing():
    expand = halfway(failing_on(BAD, ValueError, []))
    assert await through(RECORDS, lambda s: s.flat_map(expand, on_error="skip")) == GOOD


async def test_keys_and_times_stay_with_their_records_past_failures():
    def build(stream):
        keyed = stream.key_by(lambda n: n % 2).map(failing_on(BAD, ValueError, []), on_error="skip")
        return keyed.window(windows.Tumbling(0.01)).aggregate(Listing(int))

    out = await through(RECORDS, build, own_time())
    assert sorted(n for result in out for n in result.value) == GOOD
    assert all((n % 2, n // 10 * 10) == (result.key, result.start_ms) for result in out for n in result.value)


@pytest.mark.parametrize("on_error", ["fail", "skip", "dead_letter"])
async def test_map_batch_fails_its_whole_batch(on_error):
    failed = []

    def fn(batch):
        if 30 in batch:
            failed.extend(batch)
            raise StopIteration
        return batch

    flow, stream = start(RECORDS)
    out, dead = collect(stream.map_batch(fn, on_error=on_error)), collect(flow.dead_letters)
    if on_error == "fail":
        with pytest.raises(StepError) as caught:
            await flow.run()
        assert caught.value.record == failed
    else:
        await flow.run()
        assert out == [n for n in RECORDS if n not in failed]
        assert [letter.record for letter in dead] == (failed if on_error == "dead_letter" else [])


@pytest.mark.parametrize(("aggregator", "value"), [(agg.Sum, 4), (agg.Min, 1), (agg.Max, 3), (agg.Mean, 2)])
async def test_a_value_that_an_aggregator_cannot_take_leaves_its_result_alone(aggregator, value):
    records = [{"t": 0, "v": None}, {"t": 0, "v": 1}, {"t": 0, "v": "x"}, {"t": 0}, {"t": 0, "v": 3}]
    flow, stream = start(records, time=EventTime("t", unit="ms"))
    alone = collect(stream.window(MINUTE).aggregate(aggregator("v"), on_error="skip").map("value"))
    fields = agg.Fields(n=agg.Count(), v=aggregator("v"))
    together = collect(stream.window(MINUTE).aggregate(fields, on_error="skip").map("value"))
    await flow.run()
    assert (alone, together) == ([value], [{"n": 3, "v": value}])  # None is no failure.


async def test_dead_letters_of_parallel_steps_meet_and_pickle_whatever_was_raised():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    flow, stream = start(RECORDS)
    first = stream.map(failing_on([1, 2], Unprintable, []), on_error="dead_letter", parallelism=3)
    collect(first.map(failing_on([3], KeyError, []), on_error="dead_letter"))
    dead = collect(flow.dead_letters)
    await flow.run()
    assert sorted((letter.step, letter.record) for letter in dead) == [("map-1", 1), ("map-1", 2), ("map-2", 3)]
    assert all("raise kind" in letter.error.traceback for letter in dead)
    assert pickle.loads(pickle.dumps(dead)) == dead


@pytest.mark.parametrize("record", [10**5000, "x" * 10**6, list(range(10**4))], ids=["int", "str", "list"])
async def test_a_huge_record_gets_a_short_message(record):
    with pytest.raises(StepError, match="ZeroDivisionError") as caught:
        await through([record], lambda s: s.map(lambda r: 1 / 0))
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("on_error", ["fail", "dead_letter"])
async def test_input_that_a_source_cannot_decode_follows_on_error(on_error):
    source = Scripted(Chunk([1], failures=[("{", ValueError("line 2"))]), Chunk([2]))
    source.end()
    flow = Flow("test")
    out, dead = collect(flow.source(source, on_error=on_error)), collect(flow.dead_letters)
    if on_error == "fail":
        with pytest.raises(StepError, match=r"'source-1' failed on '\{': ValueError: line 2"):
            await flow.run()
    else:
        await flow.run()
        assert (out, [letter.record for letter in dead]) == ([1, 2], ["{"])


class Flaky(Sink):
    def __init__(self, failures):
        self.failures = failures
        self.calls = Counter()
        self.items = []

    async def write(self, records):
        self.calls.update(records)
        if "bad" in records and self.calls["bad"] <= self.failures:
            raise ConnectionError("down")
        self.items += records


async def write_to(sink, **options):
    flow = Flow("test")
    flow.source(IterableSource(["a", "bad", "b"])).sink(sink, **options)
    dead = collect(flow.dead_letters)
    await flow.run(batch_size=1)
    return [letter.record for letter in dead]


async def test_retry_repeats_only_the_failed_write():
    await write_to(sink := Flaky(2), retry=Retry(3, backoff=0))
    assert (sink.items, sink.calls) == (["a", "bad", "b"], {"a": 1, "bad": 3, "b": 1})


@pytest.mark.parametrize(("retry", "calls"), [(None, 1), (Retry(3, backoff=0), 3), (Retry(3, on=KeyError), 1)])
async def test_a_write_that_keeps_failing_fails_the_job(retry, calls):
    with pytest.raises(StepError) as caught:
        await write_to(sink := Flaky(9), retry=retry)
    assert (caught.value.step, caught.value.record, sink.calls["bad"]) == ("sink-1", ["bad"], calls)
    assert isinstance(caught.value.__cause__, ConnectionError)


@pytest.mark.parametrize(("on_error", "expected"), [("skip", []), ("dead_letter", ["bad"])])
async def test_a_sinks_on_error_applies_after_its_retries(on_error, expected):
    dead = await write_to(sink := Flaky(9), retry=Retry(2, backoff=0), on_error=on_error)
    assert (sink.items, sink.calls["bad"], dead) == (["a", "b"], 2, expected)


async def test_a_record_that_a_transactional_sink_cannot_encode_is_set_aside_alone():
    written = []

    class Picky(TransactionalSink):
        encode = staticmethod(failing_on(["bad"], ValueError, []))

        async def commit(self, transaction):
            written.extend(record for batch in transaction.batches() for record in batch)

    assert await write_to(Picky(), on_error="dead_letter") == ["bad"]
    assert written == ["a", "b"]
