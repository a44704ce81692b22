"""Timeouts, retries and `on_error`, for calls and for sinks."""

import asyncio
from collections import Counter

import pytest

from flowlet import Checkpoints, Flow, FlowError, Job, Retry, Sink, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.clock import Clock
from tests.async_steps.parts import Service, mapped, visited
from tests.checkpoints.parts import piped
from tests.helpers import rounds, until


async def halve(number):
    await asyncio.sleep(0)
    if number % 2:
        raise ValueError(f"{number} is odd")
    return number // 2


async def for_ever(_=None):
    await asyncio.Event().wait()


async def test_a_failed_call_fails_the_job_at_once_and_cancels_the_others():
    service = Service()
    flow, results, _ = mapped([0, 1, 2], lambda number: halve(number) if number == 1 else service(number))
    before = asyncio.all_tasks()
    with pytest.raises(StepError, match="step 'call' failed on 1: ValueError: 1 is odd") as failure:
        await flow.run()
    assert (failure.value.record, type(failure.value.__cause__)) == (1, ValueError)
    assert (results, service.running, asyncio.all_tasks()) == ([], [], before)


async def test_no_later_record_of_a_key_starts_after_its_failure():
    started = []
    with pytest.raises(StepError):
        await visited([0, 1, 2], lambda n: started.append(n) or halve(n), key=lambda _: "one", concurrency=4).run()
    assert started == [0, 1]


@pytest.mark.parametrize("options", [{}, {"key": lambda _: "one", "ordered": False}], ids=["ordered", "keyed"])
@pytest.mark.parametrize("on_error", ["skip", "dead_letter"])
async def test_failed_records_are_set_aside_and_the_rest_go_on(on_error, options):
    flow, results, letters = mapped(range(6), halve, on_error=on_error, **options)
    async with Job(flow) as job:
        await job.wait()
    assert results == [0, 1, 2]
    expected = [("call", n, f"{n} is odd") for n in (1, 3, 5) if on_error == "dead_letter"]
    assert [(letter.step, letter.record, letter.error.message) for letter in letters] == expected
    assert job.metrics().steps["call"].failed == 3


async def test_a_timeout_cancels_the_call_and_fails_its_record():
    service = Service()
    flow, _, letters = mapped(["slow"], service, timeout=0.01, on_error="dead_letter")
    await flow.run()
    [error] = [letter.error for letter in letters]
    assert (error.type, error.message) == ("TimeoutError", "the call took longer than its timeout of 0.01 s")
    assert service.running == []


async def test_a_timeout_that_races_a_retry_gives_one_result_or_one_failure():
    attempts, running = Counter(), set()

    async def call(number):
        assert number not in running
        attempts[number] += 1
        running.add(number)
        try:
            await (for_ever() if number % 5 == 0 else asyncio.sleep(0.003 + number % 5 * 0.0008))
        except asyncio.CancelledError:
            if number % 4 != 1:  # The others answer in the very moment of their timeout.
                raise
        finally:
            running.remove(number)
        return number

    flow, results, letters = mapped(
        range(100), call, concurrency=50, timeout=0.005, retry=Retry(3, backoff=0), on_error="dead_letter"
    )
    await flow.run()
    assert sorted(results + [letter.record for letter in letters]) == list(range(100))
    assert {(letter.error.type, attempts[letter.record]) for letter in letters} == {("TimeoutError", 3)}
    assert {attempts[number] for number in results if number % 4 == 1} == {1}


async def test_a_retry_doubles_its_pause_up_to_a_minute_and_reports_the_last_error():
    class Hurried(Clock):
        async def sleep(self, seconds):
            pauses.append(seconds)

    async def call(_):
        raise OSError(f"attempt {len(pauses) + 1}")

    pauses, job = [], Job(mapped([1], call, retry=Retry(5, backoff=10))[0])
    job._supervisor.environment.clock = Hurried()
    with pytest.raises(StepError, match="attempt 5"):
        async with job:
            await job.wait()
    assert pauses == [10, 20, 40, 60]


async def test_only_the_named_errors_are_retried_and_a_key_waits_meanwhile():
    calls = []

    async def call(name):
        calls.append(name)
        if calls.count(name) == 1 and name != "fine":
            raise ConnectionError if name == "flaky" else KeyError
        return name

    retry = Retry(3, backoff=0.001, on=OSError)
    flow, results, _ = mapped(["flaky", "wrong", "fine"], call, key=lambda _: 1, retry=retry, on_error="skip")
    await flow.run()
    assert (calls, results) == (["flaky", "flaky", "wrong", "fine"], ["flaky", "fine"])


async def test_a_call_that_fails_as_the_job_cancels_it_is_not_retried():
    calls = []

    async def call(number):
        calls.append(number)
        try:
            await for_ever()
        finally:
            raise ConnectionError("closed in mid-request")

    async with Job(mapped([1], call, retry=Retry(3, backoff=0))[0]) as job:
        await until(lambda: calls)
        await job.stop(timeout=0)
    assert calls == [1]


async def test_awaiting_something_cancelled_fails_only_that_record_whatever_came_before():
    async def call(name):
        if name == "group":  # Python 3.11 leaves a request to cancel on the task whose group has failed.
            async with asyncio.TaskGroup() as group:
                group.create_task(halve(1))
        if name == "cancelled":
            future = asyncio.get_running_loop().create_future()
            future.cancel()
            await future
        return name

    flow, results, letters = mapped(["group", "cancelled", "fine"], call, concurrency=1, on_error="dead_letter")
    await flow.run()
    assert (results, [letter.error.type for letter in letters]) == (["fine"], ["ExceptionGroup", "RuntimeError"])


async def test_a_plain_function_in_map_async_is_pointed_to_map():
    with pytest.raises(StepError, match="returned a str, which cannot be awaited: use `map`"):
        await mapped([1], str)[0].run()


async def test_an_input_that_does_not_pickle_is_named_before_its_call(tmp_path):
    service = Service()
    with pytest.raises(StepError, match="step 'call' failed: its input cannot be checkpointed"):
        await mapped([lambda: 1], service)[0].run(checkpoints=Checkpoints(tmp_path))
    assert service.started == []


@pytest.mark.parametrize("awaited", [(), (0,), (2, 3), range(6)], ids=str)
@pytest.mark.parametrize("retry", [None, Retry(2, on=OSError)], ids=["", "retry"])
async def test_for_each_calls_a_function_that_only_sometimes_awaits_once_for_each_record(awaited, retry):
    done = []

    async def later(number):
        await rounds(3)
        done.append(number)

    def visit(number):
        if number == 1:
            raise ValueError
        return later(number) if number in awaited else done.append(number)

    async with Job(visited(range(6), visit, retry=retry, on_error="skip")) as job:
        await job.wait()
    step = job.metrics().steps["call"]
    assert (done, step.records_out, step.failed) == ([0, 2, 3, 4, 5], 5, 1)


class Flaky(Sink):
    def __init__(self, failures):
        self.failures, self.items = failures, []

    async def write(self, records):
        if self.failures:
            self.failures -= 1
            records.clear()
            raise ConnectionError("down")
        self.items += records


async def test_a_retried_write_gets_its_whole_batch_again():
    sink = Flaky(2)
    await piped(IterableSource(range(50)), sink, retry=Retry(3, backoff=0)).run()
    assert sink.items == list(range(50))


async def test_a_write_that_is_out_of_attempts_goes_the_way_of_on_error():
    with pytest.raises(StepError, match="ConnectionError: down"):
        await piped(IterableSource([1]), Flaky(2), retry=Retry(2, backoff=0)).run()
    sink, letters = Flaky(2), ListSink()
    flow = piped(IterableSource(range(5)), sink, retry=Retry(2, backoff=0), on_error="dead_letter")
    flow.dead_letters.sink(letters)
    await flow.run(batch_size=1)
    assert ([letter.record for letter in letters.items], sink.items) == ([0], [1, 2, 3, 4])


async def generator(record):
    yield record


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda stream: stream.map_async("name"), "needs a function"),
        (lambda stream: stream.map_async(generator), "cannot take a generator"),
        (lambda stream: stream.map_async(halve, concurrency=0), "concurrency"),
        (lambda stream: stream.map_async(halve, ordered="no"), "ordered must be True or False"),
        (lambda stream: stream.map_async(halve, per_key=2), "call key_by first"),
        (lambda stream: stream.key_by(str).for_each(halve, per_key=0), "per_key"),
        (lambda stream: stream.for_each(halve, timeout=0), "timeout must be more than 0"),
        (lambda stream: stream.for_each(halve, retry=3), r"retry must be Retry\(attempts\)"),
        (lambda stream: stream.sink(ListSink(), retry=3), r"retry must be Retry\(attempts\)"),
        (lambda _: Retry(0), "attempts"),
        (lambda _: Retry(2, backoff=-1), "backoff"),
        (lambda _: Retry(2, on=[OSError]), "an exception class or a tuple"),
    ],
)
def test_a_wrong_option_is_refused_when_the_flow_is_built(build, message):
    with pytest.raises(FlowError, match=message):
        build(Flow("test").source(IterableSource([])))
