"""The exposition, judged by Prometheus's own checker and its client's parser."""

import asyncio
import os
import shutil
import subprocess

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from flowlet import Checkpoints, Job
from flowlet.connectors.files import JsonLinesSink
from flowlet.metrics import Prometheus
from flowlet.observe.catalogue import CATALOGUE
from tests.helpers import Scripted, until

from .parts import AWKWARD, endless, numbers, windowed


def samples(body):
    return [sample for family in text_string_to_metric_families(body.decode()) for sample in family.samples]


def jobs_in(registry):
    found = samples(generate_latest(registry))
    return sorted(each.labels["job_name"] for each in found if each.name == "flowlet_restarts_total")


@pytest.fixture
def promtool():
    if shutil.which("promtool") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("install promtool, from Debian's prometheus")

    def check(body):
        result = subprocess.run(["promtool", "check", "metrics"], input=body, capture_output=True)
        assert (result.returncode, result.stdout + result.stderr) == (0, b"")

    return check


@pytest.fixture
async def exposition(tmp_path):
    """Of two jobs in one registry, one of which has every metric and awkward names."""
    source, prometheus = Scripted(), Prometheus()
    flow, counts = windowed(source, name=AWKWARD)
    counts.map(lambda result: result.value, name=AWKWARD).sink(JsonLinesSink(tmp_path / "out.jsonl"))
    other, _ = endless()
    for each in (flow, other):
        each.counter("orders_total", AWKWARD, labels=["shop"]).inc(shop=AWKWARD)
    flow.gauge("level").set(-1.5)
    other.counter("level")
    flow.histogram("size_bytes", labels=["shop"], buckets=[1, 2.5]).observe(2, shop="")
    flow.meter("hits").mark()
    checkpoints = Checkpoints(tmp_path / "state", interval=None, remote=(tmp_path / "remote").as_uri())
    job = Job(flow, checkpoints=checkpoints, reporters=[prometheus])
    async with job, Job(other, reporters=[prometheus]):
        source.add(1, 61_000, split="part")
        await until(lambda: job.metrics().steps[AWKWARD].records_in)
        await job.checkpoint()
        source.context.report_backlog({"part": 7, "file-\udcff": 1})
        return generate_latest(prometheus.registry)


async def test_promtool_accepts_the_exposition(exposition, promtool):
    promtool(exposition)


async def test_every_metric_of_the_catalogue_is_exposed_and_names_stay_text(exposition):
    found = samples(exposition)
    values = {(each.name, *sorted(each.labels.items())): each.value for each in found}
    assert len(values) == len(found)
    of_any_job = [each for each in CATALOGUE if each.scope not in ("worker", "exchange")]
    expected = {f"flowlet_{each.name}{'_total' * (each.kind == 'counter')}" for each in of_any_job}
    assert {each.name for each in found if "_user_" not in each.name} == expected
    job = ("job_name", AWKWARD)
    assert values["flowlet_records_in_total", job, ("step", AWKWARD), ("subtask", "0")] == 1
    assert values["flowlet_watermark_timestamp_seconds", job, ("step", "in"), ("subtask", "0")] == 61
    assert values["flowlet_split_backlog", job, ("split", r"file-\udcff"), ("step", "in")] == 1
    assert values["flowlet_status", job, ("status", "running")] == 1
    assert values["flowlet_user_orders_total", job, ("shop", AWKWARD)] == 1
    assert values["flowlet_user_size_bytes_bucket", job, ("le", "2.5"), ("shop", "")] == 1
    assert values["flowlet_user_level", job] == -1.5


async def test_jobs_share_the_hosts_registry_while_they_run_and_leave_it_as_it_was():
    registry = CollectorRegistry(auto_describe=True)
    Counter("requests", "The host's own.", registry=registry)
    before = generate_latest(registry)
    async with Job(endless("first")[0], reporters=[Prometheus(registry)]):
        async with Job(endless("second")[0], reporters=[Prometheus(registry)]):
            assert jobs_in(registry) == await asyncio.to_thread(jobs_in, registry) == ["first", "second"]
        assert jobs_in(registry) == ["first"]
    assert generate_latest(registry) == before
    assert len(registry._collector_to_names) == 1


async def test_its_own_registry_keeps_the_last_figures_of_each_name():
    prometheus = Prometheus()
    for count in (3, 5):
        await numbers(count).run(reporters=[prometheus])
    labels = {"job_name": "numbers", "step": "out", "subtask": "0"}
    assert prometheus.registry.get_sample_value("flowlet_records_out_total", labels) == 5
    assert jobs_in(prometheus.registry) == ["numbers"]
