"""What a job keeps of the requests around it."""

import decimal
from contextvars import ContextVar

import pytest

from flowlet import Flow, Job, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.job.job import control_of

TRACE = ContextVar("trace", default=None)


async def test_steps_see_no_context_variable_of_the_starter_but_its_decimal_precision():
    def look(_):
        return TRACE.get(), decimal.getcontext().prec

    async def look_later(seen):
        return seen, look(None)

    flow, sink = Flow("context"), ListSink()
    flow.source(IterableSource([1])).map(look).map_async(look_later).sink(sink)
    TRACE.set("the first request")
    with decimal.localcontext(prec=50):
        await flow.run()
    assert sink.items == [((None, 50), (None, 50))]


@pytest.mark.parametrize("on_error", ["skip", "dead_letter"])
@pytest.mark.parametrize("log_records", [True, False])
async def test_records_can_be_kept_out_of_the_log_and_the_history(caplog, on_error, log_records):
    flow, letters = Flow("private", on_error, log_records=log_records), ListSink()
    flow.source(IterableSource(["ann@example.org"])).map(int).sink(ListSink())
    flow.dead_letters.sink(letters)
    async with Job(flow) as job:
        await job.wait()
    for text in (caplog.text, repr(control_of(job).history().dead_letters)):
        assert ("ann@" in text, "ValueError" in text) == (log_records, True)
    assert [each.record for each in letters.items] == ["ann@example.org"] * (on_error == "dead_letter")


async def test_a_failure_does_not_quote_the_record_either():
    flow = Flow("private", log_records=False)
    flow.source(IterableSource(["ann@example.org"])).map(lambda text: 1 / 0).sink(ListSink())
    with pytest.raises(StepError) as raised:
        await flow.run()
    assert ("ann@" in str(raised.value), raised.value.record) == (False, "ann@example.org")
