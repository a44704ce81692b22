"""A cluster as its operator sees it. The tests share one of two workers, in their order, and each leaves it running."""

import asyncio
import json
import logging
import os
import re
import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import pytest_asyncio
from playwright.async_api import expect
from prometheus_client.parser import text_string_to_metric_families

from flowlet import Checkpoints, Restart
from flowlet.cluster import Cluster
from flowlet.job.job import control_of
from flowlet.observe.catalogue import CATALOGUE, readings
from flowlet.web import dashboard
from tests.browser import browser, in_browser, page
from tests.helpers import until
from tests.web.parts import client_of, served

__all__ = ["browser", "page"]
pytestmark = [in_browser, pytest.mark.xdist_group("watched cluster")]

FLOW = "tests.cluster.watched"
STEPS = ["views", "check", "trip", "page", "count", "value", "out", "moody"]


class Scene(logging.Handler):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.records, self.now = folder, [], 1000
        (folder / "in").mkdir()
        self.files = [folder / "in" / name for name in ("a.jsonl", "b.jsonl")]
        for worker in (0, 1):
            self.add(worker, [{"first of": worker}] * (1 + worker))

    def emit(self, record):
        self.records.append(record)

    def add(self, worker, views):
        with self.files[worker].open("a") as file:
            file.writelines(json.dumps({"page": "home", "ts": self.now} | view) + "\n" for view in views)

    async def feed(self, views, workers=(0, 1)):
        """Waits until each of the workers has read them."""
        before = self.cluster.metrics().steps["check"].records_in
        for worker in workers:
            self.add(worker, views)
        await until(lambda: self.cluster.metrics().steps["check"].records_in >= before + len(workers) * len(views))

    async def finding(self, about):
        async with asyncio.timeout(30):
            while not (found := [each for each in self.cluster.diagnose() if about in each.problem]):
                await asyncio.sleep(0.05)
        return found[0]

    def pid(self, worker):
        return self.cluster.metrics().workers[worker].pid

    def logged(self, text):
        return [record for record in self.records if text in record.getMessage()]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def scene(tmp_path_factory):
    scene = Scene(folder := tmp_path_factory.mktemp("watched"))
    loggers = [logging.getLogger(name) for name in ("flowlet", "shop")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WATCHED", str(folder))
        patch.setenv("FOLLOW", "")
        patch.setattr(sys, "path", sys.path.copy())
        patch.delitem(sys.modules, FLOW, raising=False)
        before = [(logger, logger.level, logger.handlers.copy()) for logger in loggers]
        for logger in loggers:
            logger.setLevel(logging.INFO)
            logger.addHandler(scene)
        checkpoints = Checkpoints(folder / "state", interval=0.05, remote=(folder / "remote").as_uri())
        scene.cluster = Cluster(FLOW, 2, checkpoints=checkpoints, restart=Restart(10, backoff=0.3))
        control_of(scene.cluster).observer.sample_seconds = 0.1
        try:
            async with scene.cluster:
                await until(lambda: scene.cluster.metrics().steps["moody"].records_out == 3)
                if scene.cluster.metrics().workers[0].records_read == 2:  # A followed file goes by its first line.
                    scene.files.reverse()
                yield scene
        finally:
            for logger, level, handlers in before:
                logger.setLevel(level)
                logger.handlers = handlers


async def test_a_first_start_resumes_nothing(scene):
    assert scene.cluster.metrics().checkpoints.resumed_from is None
    assert not scene.logged("resumed") and len(scene.logged("loaded")) == 1


async def test_figures_are_those_of_the_users_steps_over_all_workers(scene):
    await scene.feed([{}], workers=[0 if scene.files[0].name == "a.jsonl" else 1])
    await scene.feed([{"page": f"p{n % 10}"} for n in range(97)] + [{"divisor": 0}])
    await until(lambda: scene.cluster.metrics().steps["moody"].records_out == 198)
    await scene.cluster.checkpoint()
    metrics, history = scene.cluster.metrics(), control_of(scene.cluster).history()
    assert list(metrics.steps) == STEPS
    assert [(each.index, each.worker, each.records_in) for each in metrics.steps["check"].subtasks] == [
        (0, 0, 100),
        (1, 1, 100),
    ]
    assert (metrics.steps["count"].records_in, len(metrics.steps["out"].subtasks)) == (198, 1)
    assert [(each.records_read, each.status) for each in metrics.workers] == [(100, "running")] * 2
    exchanges = {each.name: each for each in metrics.exchanges}
    assert {name: each.combined for name, each in exchanges.items()} == {
        "page to count": True,
        "value to out": False,
        "page to moody": False,
    }
    assert 0 < exchanges["page to count"].records_sent < exchanges["page to moody"].records_sent < 198
    user = {(each.name, *each.labels.values()): each for each in metrics.user}
    assert (user["seen", "p9"].value, user["visits",].value, user["sizes",].buckets[0]) == (18, 200, (10, 200))
    assert (user["last", "0"].value, user["last", "1"].value) == (1000, 1000)
    assert metrics.checkpoints.remote.url.endswith("/remote") and metrics.checkpoints.remote.uploaded_bytes
    assert {each.worker for each in history.checkpoints} >= {0, 1}
    assert [each.error.type for each in history.dead_letters] == ["ZeroDivisionError"] * 2
    assert (await asyncio.to_thread(scene.cluster.metrics)).steps.keys() == metrics.steps.keys()


async def test_one_scrape_has_the_workers_and_the_exchanges(scene):
    text = (await client_of(dashboard(scene.cluster)).get("/metrics")).text
    found = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert len({(each.name, *each.labels.items()) for each in found}) == len(found)
    own = [each for each in CATALOGUE if each.scope in ("worker", "exchange")]
    assert {each.name for each in found} > {f"flowlet_{e.name}{'_total' * (e.kind == 'counter')}" for e in own}


async def test_log_records_reach_this_process_with_their_worker(scene):
    await scene.feed([{"say": "hello"}], workers=[1])
    await until(lambda: scene.logged("connects"))
    [said], [masked] = scene.logged("says"), scene.logged("connects")
    assert (said.name, said.getMessage(), said.worker, said.order) == ("shop", "[worker 1] says hello", 1, {"id": 7})
    assert masked.getMessage() == "[worker 1] connects to db://me:***@host"
    assert not scene.logged("mutters")


async def test_a_connectors_problem_in_one_worker_is_the_jobs(scene):
    (outage := scene.folder / f"outage-{scene.pid(1)}").touch()
    found = await scene.finding("connector has a problem")
    assert (found.step, found.evidence[:12]) == ("moody", "In worker 1:")
    assert (scene.cluster.status, scene.cluster.problems) == ("unhealthy", {"moody": "in worker 1: no answer"})
    outage.unlink()
    await until(lambda: scene.cluster.status == "running")


async def test_a_worker_that_restarts_in_its_process_is_logged_once_and_remembered(scene):
    (scene.folder / "trap").touch()
    scene.add(1, [{"trap": "trap"}])
    await until(lambda: scene.cluster.metrics().restarts == 1 and scene.cluster.status == "running")
    [record] = scene.logged("tripped")
    assert (record.worker, record.step, type(record.exc_info[1].__cause__)) == (1, "trip", ValueError)
    history = control_of(scene.cluster).history()
    [incident] = history.exceptions
    assert (incident.worker, incident.step, incident.error.type, incident.restarted) == (1, "trip", "ValueError", True)
    events = [(each.status, each.worker) for each in history.timeline]
    assert events == [("starting", None), ("running", None), ("restarting", 1), ("running", 1)]


async def test_a_frozen_worker_is_missing_and_holds_up_no_figure(scene, monkeypatch):
    monkeypatch.setattr("flowlet.observe.feed.SILENT_SECONDS", 0.5)
    os.kill(pid := scene.pid(1), signal.SIGSTOP)
    try:
        await scene.feed([{"page": "x" * n} for n in range(10)], workers=[0])
        found = await scene.finding("worker 1 is missing")
        assert f"process {pid}" in found.evidence and scene.cluster.status == "unhealthy"
        assert scene.cluster.problems["worker 1"].startswith("it has not answered for")
        assert scene.cluster.metrics().workers[0].waiting_bytes
    finally:
        os.kill(pid, signal.SIGCONT)
    await until(lambda: scene.cluster.status == "running")


async def test_no_total_goes_back_when_a_process_is_replaced(scene):
    restarts = scene.cluster.metrics().restarts
    os.kill(pid := scene.pid(1), signal.SIGKILL)
    await scene.finding("worker 1 is missing")
    assert "SIGKILL" in scene.cluster.problems["worker 1"]
    await until(lambda: any(each.unreachable == (1,) for each in scene.cluster.metrics().exchanges))
    await until(lambda: scene.cluster.status == "running" and scene.pid(1) != pid)
    await scene.feed([{"say": "back"}], workers=[1])
    await until(lambda: scene.logged("[worker 1] says back"))
    assert scene.cluster.metrics().restarts == restarts + 1
    totals = defaultdict(list)
    for sample in [*control_of(scene.cluster).history().samples, scene.cluster.metrics()]:
        for name, labels, value, metric, _ in readings(sample):
            if metric.kind != "gauge":
                totals[name, *labels.values()].append(round(value, 6))
    assert [series for series, values in totals.items() if values != sorted(values)] == []


async def test_a_worker_that_dies_again_is_found(scene):
    os.kill(pid := scene.pid(1), signal.SIGKILL)
    found = await scene.finding("worker 1 keeps dying")
    assert "2 times" in found.evidence and "SIGKILL" in found.evidence
    await until(lambda: scene.cluster.status == "running" and scene.pid(1) != pid)


async def test_a_split_that_holds_back_the_watermark_of_another_worker_is_found(scene):
    scene.now += 100
    await scene.feed([{}], workers=[0])
    found = await scene.finding("holds the watermark back")
    assert scene.files[1].name in found.problem and scene.files[0].name in found.evidence
    await scene.feed([{}], workers=[1])


async def test_late_records_are_counted_against_records_and_not_partial_results(scene):
    await until(lambda: scene.cluster.metrics().steps["count"].watermark_ms > (scene.now - 1) * 1000)
    await scene.feed([{}] * 900 + [{"ts": scene.now - 50}] * 100)
    await until(lambda: scene.cluster.metrics().steps["count"].late == 200)
    found = await scene.finding("late")
    assert found.step == "count" and re.match(r"200 of 2,\d{3} records", found.evidence)


async def test_a_worker_with_most_of_the_work_is_found(scene):
    scene.add(1, [{"nap": 0.002}] * 600)
    found = await scene.finding("worker 1 has most of the work")
    assert found.step == "check" and "rebalance()" in found.advice


async def test_skipped_records_are_judged_over_all_workers(scene):
    await scene.feed([{"divisor": 0}] * 100)
    found = await scene.finding("of its records fail")
    assert found.step == "check" and "were skipped. The latest error was ZeroDivisionError" in found.evidence


async def test_only_the_supervisor_stores_a_timeline_and_it_has_the_workers_restarts(scene):
    [file] = (scene.folder / "state").rglob("timeline.jsonl")
    entries = list(map(json.loads, file.read_text().splitlines()))
    assert file.parent.name == "state" and ("restarting", 1) in [(e["status"], e.get("worker")) for e in entries]
    assert not list((scene.folder / "remote").rglob("timeline*"))


async def test_the_dashboard_shows_the_users_graph_and_the_workers(scene, page):
    async def visit(name, selector, texts):
        await page.get_by_role("link", name=re.compile(rf"^{name}( [\d.K]+)?$")).first.click()
        await expect(page.locator(selector)).to_contain_text(texts)

    async with served(dashboard(scene.cluster)) as url:
        await page.goto(url)
        await visit("Overview", ".task header", ["2 by key", "in worker 0"])
        await expect(page.locator(".task a span b")).to_have_count(len(STEPS))
        await expect(page.locator(".edge.exchange")).to_have_count(3)
        await visit("Workers", "[data-key=Workers] tbody tr", [str(scene.pid(0)), str(scene.pid(1))])
        await expect(page.locator("[data-key=Exchanges] tbody tr")).to_contain_text(["partial results", "records"])
        await visit("moody", "[data-key=Subtasks] th", ["Subtask", "Worker"])
        await visit("Checkpoints", "[data-key=History] th", ["Worker", "Checkpoint"])
        await visit("Timeline", ".events li", ["running"])
        await visit("Errors", "[data-key='Dead letters']", "ZeroDivisionError")
        await expect(page.locator("nav .pill")).to_have_text(re.compile(r"2\d\d"))
        await visit("Configuration", "[data-key=count]", "assigner.size10")
    answer = (await client_of(dashboard(scene.cluster)).get("/api/jobs/shop/workers")).json()
    names = {name for part in answer.values() for each in part for name in (*each, *each["rates"])}
    assert names <= set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/reference/http.md").read_text()))
