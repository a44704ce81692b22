"""How a job calls its reporters, and that none of them can harm it."""

import asyncio
import re
import threading
from pathlib import Path

import pytest

from flowlet import Flow, FlowError, Job, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.metrics import Graphite, Logging, Reporter, StatsD
from flowlet.observe import reporting
from flowlet.observe.catalogue import CATALOGUE
from tests.helpers import until

from .parts import Keeping, endless, numbers


def increases(reports, name, **labels):
    readings = (reading for report in reports for reading in report.readings)
    return [each.increase for each in readings if each.name == name and labels.items() <= each.labels.items()]


def test_the_docs_list_the_catalogue():
    listed = []
    for line in (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text().splitlines():
        if line.startswith("## "):
            scope = ["job", *re.findall(r"`(\w+)`", line)][-1]
        elif line in ("Counters:", "Gauges:"):
            kind = line.removesuffix("s:").lower()
        elif line.startswith("- "):
            listed += [(name, kind, scope) for name in re.findall(r"`(\w+)`", line.partition(":")[0])]
    assert sorted(listed) == sorted((each.name, each.kind, each.scope) for each in CATALOGUE)


async def test_the_last_report_has_the_final_figures_and_status():
    reporter = Keeping()
    await numbers(5).run(reporters=[reporter])
    assert [report.metrics.status for report in reporter.reports] == ["finished"]
    assert increases(reporter.reports, "records_out", step="out") == [5]
    flow = Flow("failing")
    flow.source(IterableSource([0])).map(lambda n: 1 / n).sink(ListSink())
    with pytest.raises(StepError):
        await flow.run(reporters=[reporter])
    assert reporter.reports[-1].metrics.status == "failed"


async def test_increases_add_up_across_failed_reports_and_further_starts(caplog):
    class Flaky(Keeping):
        down, refused = False, 0

        async def report(self, report):
            if self.down:
                self.refused += 1
                raise OSError("down")
            await super().report(report)

    (flow, source), reporter = endless(), Flaky(every=0.01)
    counter = flow.counter("events")
    job = Job(flow, reporters=[reporter])
    async with job:
        counter.inc(3)
        await until(lambda: reporter.reports)
        reporter.down = True
        counter.inc(4)
        source.add(1, 2)
        await until(lambda: reporter.refused > 1)
        reporter.down = False
    async with job:
        counter.inc(5)
        await until(lambda: job.metrics().steps["out"].records_out == 2)
    assert sum(increases(reporter.reports, "user_events")) == 12
    assert sum(increases(reporter.reports, "records_out", step="out")) == 4
    assert min(increases(reporter.reports, "idle_seconds")) >= 0
    assert [record.levelname for record in caplog.records if "Flaky failed" in record.message] == ["WARNING"]


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, SystemExit, StopIteration])
@pytest.mark.parametrize("on_a_thread", [False, True])
async def test_a_reporter_that_raises_is_logged_and_called_again(error, on_a_thread, caplog):
    threads = []

    class Plain(Reporter):
        every = 0.01

        def report(self, report):
            threads.append(threading.current_thread())
            raise error("broken")

    class Async(Plain):
        async def report(self, report):
            super().report(report)

    async with Job(endless()[0], reporters=[Plain() if on_a_thread else Async()]) as job:
        await until(lambda: len(threads) > 2)
    assert job.status == "stopped"
    assert (threads[0] is not threading.current_thread()) == on_a_thread
    assert len([record for record in caplog.records if "failed" in record.message]) == 1


@pytest.mark.parametrize("on_a_thread", [False, True])
async def test_a_reporter_that_hangs_holds_up_neither_the_job_nor_other_reporters(on_a_thread, monkeypatch, caplog):
    monkeypatch.setattr(reporting, "_LAST_REPORT_SECONDS", 0.02)
    calls, release = [], threading.Event()

    class Plain(Reporter):
        every = 0.01

        def report(self, report):
            calls.append(report)
            release.wait()

    class Async(Plain):
        async def report(self, report):
            calls.append(report)
            await asyncio.Event().wait()

    (flow, source), other, tasks = endless(), Keeping(every=0.01), asyncio.all_tasks()
    try:
        async with Job(flow, reporters=[Plain() if on_a_thread else Async(), other]) as job:
            await until(lambda: calls and len(other.reports) > 3)
            source.add(1)
            source.end()
            await job.wait()
    finally:
        release.set()
    assert (job.status, job.metrics().steps["out"].records_out, len(calls)) == ("finished", 1, 1)
    assert asyncio.all_tasks() == tasks
    assert "the job has ended" in caplog.text


async def test_a_stop_during_the_last_report_does_not_hide_the_failure():
    class Slow(Reporter):
        async def report(self, report):
            job._supervisor.abort()
            await asyncio.sleep(0.01)

    flow = Flow("failing")
    flow.source(IterableSource([0])).map(lambda n: 1 / n).sink(ListSink())
    job = Job(flow, reporters=[Slow()])
    with pytest.raises(StepError):
        async with job:
            await job.wait()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Job(numbers(), reporters=Logging()), "list of Reporters"),
        (lambda: Job(numbers(), reporters=[Logging]), "list of Reporters"),
        (lambda: Job(numbers(), reporters=[Keeping(every=0)]), "at least"),
        (lambda: Logging(level="info"), "logging.INFO"),
        (lambda: StatsD(""), "host"),
        (lambda: StatsD("127.0.0.1", "8125"), "port"),
        (lambda: Graphite("127.0.0.1", prefix="a b"), "prefix"),
        (lambda: Graphite("127.0.0.1", tags=["env:prod"]), "tags"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()
