"""What a checkpoint stores of the calls, and what the next start does with it."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from random import Random

import pytest

from flowlet import Chunk, EventTime, Flow, JobError, Retry, StateError, StepError, agg, windows
from flowlet.connectors.memory import IterableSource
from tests.async_steps.parts import Service, mapped, visited
from tests.checkpoints.parts import Marked, finish, job_in, piped
from tests.helpers import Gated, Scripted, crash, rounds, until

MODES = ["unaligned", "aligned", "at_least_once"]


def answering():
    service = Service()
    service.answer_all()
    return service


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("mode", MODES)
async def test_a_slow_call_among_quick_ones_is_the_only_one_made_again_after_a_crash(tmp_path, mode, ordered):
    service = Service()
    flow, before, _ = mapped(range(1, 6), service, concurrency=2, ordered=ordered)
    async with job_in(tmp_path, flow, mode=mode) as job:
        await service.answer(2, 3, 4, 5)
        assert (await job.checkpoint()).in_flight_records == (5 if ordered else 1)
        await crash(job)
    service = answering()
    flow, after, _ = mapped(range(1, 6), service, concurrency=2, ordered=ordered)
    await finish(job_in(tmp_path, flow, mode=mode))
    assert (service.started, before + after) == ([1], [1, 2, 3, 4, 5] if ordered else [2, 3, 4, 5, 1])


@pytest.mark.parametrize("step", ["map_async", "for_each", "for_each with a lambda"])
async def test_a_replay_sees_the_record_as_it_came_although_the_call_had_changed_it(tmp_path, step):
    async def save(record):
        await service(record.pop("id"))

    def build():
        if step == "map_async":
            return mapped([{"id": 7}], save)[0]
        return visited([{"id": 7}], save if step == "for_each" else lambda record: service(record.pop("id")))

    for _ in range(2):
        service = Service()
        async with job_in(tmp_path, build()) as job:
            await service.has_running(7)
            await job.checkpoint()
            await crash(job)
    service = answering()
    await finish(job_in(tmp_path, build()))
    assert service.started == [7]


async def test_a_call_that_ends_between_two_checkpoints_is_stored_as_ended(tmp_path):
    service = Service()
    async with job_in(tmp_path, mapped(range(2), service)[0], interval=0.005) as job:
        await service.has_running(0, 1)
        await job.checkpoint()
        await service.answer(1)
        await until(lambda: not job._supervisor.run.coordinator.needed)
        await crash(job)
    service = answering()
    flow, results, _ = mapped(range(2), service)
    await finish(job_in(tmp_path, flow))
    assert (service.started, results) == ([0], [0, 1])


async def test_a_stop_waits_for_the_calls_and_leaves_none_to_repeat(tmp_path):
    service = Service()
    flow, results, _ = mapped(range(100), service, concurrency=2)
    async with job_in(tmp_path, flow) as job:
        await service.has_running(0, 1)
        stopping = asyncio.create_task(job.stop())
        await rounds()
        assert not stopping.done()
        service.answer_all()
        await stopping
    assert (job.status, job.metrics().checkpoints.last.in_flight_records) == ("stopped", 0)
    await finish(job_in(tmp_path, flow))
    assert results == service.started == list(range(100))


@pytest.mark.parametrize("mode", MODES)
async def test_a_stop_that_is_out_of_time_cancels_the_calls_and_keeps_their_records_in_order(tmp_path, mode):
    service = Service()
    async with job_in(tmp_path, visited(range(100), service, key=lambda n: n % 2, concurrency=4), mode=mode) as job:
        await service.answer(0)
        await service.has_running(1, 2)
        await job.stop(timeout=0)
    assert service.running == []
    service = answering()
    await finish(job_in(tmp_path, visited(range(100), service, key=lambda n: n % 2, parallelism=3), mode=mode))
    assert sorted(service.started, key=lambda n: n % 2) == [*range(2, 100, 2), *range(1, 100, 2)]


@pytest.mark.parametrize("on_error", ["dead_letter", "fail"])
async def test_a_stored_failure_is_set_aside_or_tried_again_as_the_step_now_says(tmp_path, on_error):
    service = Service()
    flow, _, _ = mapped([0, 1], lambda n: service(n) if n == 0 else 1 / 0, on_error="dead_letter")
    async with job_in(tmp_path, flow) as job:
        await service.has_running(0)
        await job.checkpoint()
        await crash(job)
    flow, results, letters = mapped([0, 1], answering(), on_error=on_error)
    await finish(job_in(tmp_path, flow))
    failures = [(letter.record, letter.error.type) for letter in letters]
    assert (results, failures) == (([0, 1], []) if on_error == "fail" else ([0], [(1, "ZeroDivisionError")]))


async def test_a_stored_record_that_fails_the_job_goes_on_once_the_function_is_mended(tmp_path):
    async def broken(number):
        return 1 / await service(number)

    service = Service()
    with pytest.raises(StepError, match="ZeroDivisionError"):
        async with job_in(tmp_path, mapped(range(3), broken)[0]) as job:
            await service.has_running(0, 1, 2)
            await job.checkpoint()
            service.answer_all()
            await job.wait()
    flow, results, _ = mapped(range(3), answering())
    await finish(job_in(tmp_path, flow))
    assert results == [0, 1, 2]


async def test_calls_stored_without_keys_are_refused_by_a_step_that_now_has_keys(tmp_path):
    service = Service()
    async with job_in(tmp_path, mapped(range(2), service)[0]) as job:
        await service.has_running(0, 1)
        await job.stop(timeout=0)
    with pytest.raises(StateError, match=r"step 'call'.*drop_state=\['call'\]"):
        await finish(job_in(tmp_path, mapped(range(2), answering(), key=str)[0]))
    flow, results, _ = mapped(range(2), answering())
    await finish(job_in(tmp_path, flow))
    assert results == [0, 1]


async def test_a_write_that_pauses_before_its_retry_holds_up_no_checkpoint_and_is_stored(tmp_path):
    class Down(Gated):
        async def write(self, records):
            self.calls += 1
            raise ConnectionError

    source, down, up = Scripted(Chunk([1, 2])), Down(), Gated()
    async with job_in(tmp_path, piped(source, down, retry=Retry(2, backoff=3600))) as job:
        await until(lambda: down.calls)
        assert (await job.checkpoint()).in_flight_records == 2
        await crash(job)
    source.end()
    up.gate.set()
    await finish(job_in(tmp_path, piped(source, up)))
    assert up.items == [1, 2]


class Lives:
    """One job's flows and sinks. A record is [key, second, number], and every 23rd cannot be served."""

    def __init__(self, random, records):
        self.random, self.records = random, records
        self.results, self.counts, self.late, self.letters = Marked(), Marked(), Marked(), Marked()
        self.effects = set()

    async def call(self, record):
        key, second, number = record
        record.append("changed")
        try:
            await rounds(self.random.choice([0, 0, 1, 5, 60]))
        except asyncio.CancelledError:
            if number % 2:
                return "cut short"
            raise
        if number % 23 == 0:
            raise ValueError
        return key, second, number

    async def visit(self, result):
        await rounds(self.random.randrange(3))
        self.effects.add(result)

    def flow(self):
        random, flow = self.random, Flow("test")
        keyed = flow.source(IterableSource(self.records), time=EventTime(1, unit="s", delay=2)).map(list).key_by(0)
        results = keyed.map_async(
            self.call,
            concurrency=random.choice([2, 20]),
            per_key=random.choice([1, 3]),
            ordered=random.random() < 0.4,
            on_error="dead_letter",
        )
        results.sink(self.results)
        results.for_each(self.visit, concurrency=4, parallelism=random.randint(1, 2))
        windowed = results.window(windows.Tumbling(5))
        windowed.aggregate(agg.Count()).map(lambda r: ((r.key, r.start_ms // 1000), r.value)).sink(self.counts)
        windowed.late.sink(self.late)
        flow.dead_letters.map(lambda failure: failure.record[2]).sink(self.letters)
        return flow


def by_key(records):
    grouped = defaultdict(list)
    for record in records:
        grouped[record[0]].append(record)
    return grouped


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.soak) for n in range(6, 150))])
async def test_results_their_order_and_what_is_late_are_exact_through_crashes_and_stops(tmp_path, seed):
    random, status = Random(seed), None
    records = [(random.choice("aaaabcde"), n // 4 + random.randrange(8), n) for n in range(300)]
    lives = Lives(random, records)
    while status != "finished":
        sizes = {"batch_size": random.choice([3, 20]), "capacity": random.choice([4, 40])}
        # With one input for every task, at least once is exact too.
        job = job_in(tmp_path, lives.flow(), mode=random.choice(["unaligned", *MODES]), **sizes)
        async with job:
            for _ in range(2):
                await rounds(random.randrange(200))
                with suppress(JobError):  # An earlier life has finished it, and crashed before it could say so.
                    await job.checkpoint()
            await rounds(random.randrange(50))
            await (crash(job) if random.random() < 0.7 else job.stop(timeout=random.choice([0, 100])))
        status = job.status

    served = [record for record in records if record[2] % 23]
    late = [r for r in served if max(earlier[1] for earlier in records[: r[2]]) - 2 >= r[1] // 5 * 5 + 5]
    assert by_key(lives.results.items) == by_key(served)
    assert lives.effects == set(served)
    assert sorted(lives.letters.items) == list(range(0, 300, 23))
    assert late and sorted(lives.late.items) == sorted(late)
    counts = Counter((record[0], record[1] // 5 * 5) for record in served if record not in late)
    assert sorted(lives.counts.items) == sorted(counts.items())
