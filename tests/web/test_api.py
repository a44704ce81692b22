"""What the JSON API, the probes and /metrics answer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI

from examples.dashboard import flow as shop
from flowlet import Flow, FlowError, Job, Restart, Sink, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.web import dashboard
from tests.helpers import Gated, until
from tests.web.parts import MARKUP, Sample, client_of

MANUAL = (Path(__file__).parents[2] / "docs/reference/http.md").read_text()
OF_A_JOB = ["", "/series", "/checkpoints", "/timeline", "/errors", "/config", "/user-metrics"]
OF_A_STEP = ["/steps/divide", "/steps/divide/series"]
PATHS = ["/api/jobs", "/api/process", *(f"/api/jobs/sums{path}" for path in OF_A_JOB + OF_A_STEP)]


async def read(client, path):
    answer = await client.get(path)
    assert answer.status_code == 200, answer.text
    return answer.json()


async def test_a_job_is_shown_before_during_and_after_its_run(tmp_path):
    sample = Sample(tmp_path)
    client = client_of(dashboard(sample.job))

    async def state():
        for path in PATHS:
            await read(client, path)
        [job] = (await read(client, "/api/jobs"))["jobs"]
        return job["name"], job["status"], job["records_in"], job["records_out"], bool(job["rates"])

    assert await state() == ("sums", "created", 0, 0, False)
    async with sample.job:
        sample.source.add(1, 2, 3)
        await until(lambda: len(sample.sink.items) == 3)
        assert await state() == ("sums", "running", 3, 3, True)
    assert await state() == ("sums", "stopped", 3, 3, False)
    events = (await read(client, "/api/jobs/sums/timeline"))["events"]
    assert [event["status"] for event in events] == ["stopped", "stopping", "running", "starting"]


async def test_backpressure_shows_in_the_graph_the_series_and_the_checkpoints(tmp_path):
    sample = Sample(tmp_path, sink=Gated(), capacity=4, batch_size=2)
    client = client_of(dashboard(sample.job))
    for _ in range(20):
        sample.source.add(1, 2)
    async with sample.job:
        await until(lambda: sample.job._supervisor.observer.samples[-1].steps["numbers"].backpressured_seconds)
        info = await sample.job.checkpoint()
        job = await read(client, "/api/jobs/sums")
        series = await read(client, "/api/jobs/sums/steps/numbers/series")
        [attempt] = (await read(client, "/api/jobs/sums/checkpoints"))["checkpoints"]
        sample.sink.gate.set()
    assert [(edge["from"], edge["to"], edge["chained"]) for edge in job["edges"]] == [
        ("numbers", "divide", True),
        ("divide", "out", False),
    ]
    assert [step["task"] for step in job["steps"]] == ["numbers", "numbers", "out"]
    assert job["steps"][2]["fill"] == 1 and job["rates"]["backpressured"] > 0
    assert max(series["backpressured"]) > 0 and len(set(map(len, series.values()))) == 1
    assert (attempt["status"], attempt["in_flight_bytes"]) == ("completed", info.in_flight_bytes)
    assert info.in_flight_bytes > 0


async def test_a_failed_job_shows_its_restarts_its_exceptions_and_a_finding(tmp_path):
    sample = Sample(tmp_path, restart=Restart(1, backoff=0))
    client = client_of(dashboard(sample.job))
    sample.source.add("\ud800")
    with pytest.raises(StepError):
        async with sample.job:
            await sample.job.wait()
    [job] = (await read(client, "/api/jobs"))["jobs"]
    assert (job["status"], job["restarts"], job["findings"][0]["step"]) == ("failed", 1, "divide")
    assert list(job["findings"][0]) == ["step", "problem", "evidence", "advice"]
    exceptions = (await read(client, "/api/jobs/sums/errors"))["exceptions"]
    assert [(each["error"]["type"], each["restarted"]) for each in exceptions] == [
        ("ValueError", False),
        ("ValueError", True),
    ]


async def test_delivered_leaves_out_dead_letters_and_what_a_sink_gave_up():
    class Picky(Sink):
        async def write(self, records):
            assert records != [2]

    flow = Flow("picky", on_error="dead_letter")
    flow.source(IterableSource([0, 1, 2, 3])).map(lambda n: n // n * n).sink(Picky())
    flow.dead_letters.map(str).sink(ListSink())
    async with Job(flow, batch_size=1) as job:
        await job.wait()
    shown = await read(client_of(dashboard(job)), "/api/jobs/picky")
    assert [shown[name] for name in ("records_in", "delivered", "failed", "dead_lettered")] == [4, 2, 2, 2]
    assert shown["records_out"] == 5  # All that the last steps took, which programs go by.


async def test_every_field_of_the_api_is_in_the_manual(tmp_path):
    def names_in(value):
        if isinstance(value, dict):
            return set(value).union(
                *(names_in(value[name]) for name in value.keys() - {"settings", "options", "job", "unavailable"})
            )
        return set().union(*map(names_in, value)) if isinstance(value, list) else set()

    sample = Sample(tmp_path, on_error="dead_letter", remote=(tmp_path / "remote").as_uri())
    client = client_of(dashboard(sample.job))
    async with sample.job:
        sample.source.add(0, 1)
        await until(lambda: sample.sink.items and len(sample.job._supervisor.observer.samples) > 1)
        await sample.job.savepoint(tmp_path / "saved")
        names = names_in([await read(client, path) for path in PATHS])
    assert names - set(re.findall(r"`(\w+)`", MANUAL)) == set()


@pytest.mark.parametrize("name", ["eu/orders", "..", "sums/checkpoints", "a~2Fb", "50% ?#é", MARKUP])
async def test_any_name_has_an_id_that_finds_it(name):
    client = client_of(dashboard(Sample(name=name, step=name).job, Sample(name="a/b").job))
    listed = (await read(client, "/api/jobs"))["jobs"][0]
    job = await read(client, f"/api/jobs/{listed['id']}")
    step = await read(client, f"/api/jobs/{job['id']}/steps/{job['steps'][1]['id']}")
    assert job["name"] == step["name"] == name


@pytest.mark.parametrize(
    ("path", "status", "problem"),
    [
        ("/api/jobs/other", 404, "no job has the id 'other'"),
        ("/api/jobs/sums/steps/other/series", 404, "no step of 'sums' has the id 'other'"),
        ("/api/jobs/sums/series?seconds=nan", 400, "seconds must be a whole number"),
        ("/api/jobs/sums/stop", 405, "Method Not Allowed"),
        ("/static/%2e%2e/app.py", 404, "Not Found"),
    ],
)
async def test_a_bad_request_gets_its_reason_as_json(path, status, problem):
    answer = await client_of(dashboard(Sample().job)).get(path)
    assert answer.status_code == status and problem in answer.json()["error"]


async def test_the_probes_tell_a_job_that_waits_for_a_server_from_one_that_has_failed():
    sample = Sample()
    client = client_of(dashboard(sample.job, Sample(name="spare").job))

    async def probes():
        return [(await client.get(path)).status_code for path in ("/healthz", "/readyz")]

    assert await probes() == [200, 503]
    async with sample.job:
        assert await probes() == [200, 200]
        sample.source.problem = "no answer"
        assert await probes() == [200, 503]
        sample.source.add(0)
        with pytest.raises(StepError):
            await sample.job.wait()
    assert await probes() == [503, 503]


@pytest.mark.parametrize("path", ["/ops/flowlet", "/ops/flowlet/"])
async def test_it_works_under_a_prefix(path):
    host = FastAPI()
    host.mount("/ops/flowlet", dashboard(Sample().job))
    client = client_of(host)
    page = await client.get(path, follow_redirects=True)
    assert page.url.path == "/ops/flowlet/"
    for link in [*re.findall(r'(?:href|src)="([^#"]+)"', page.text), "api/jobs", "metrics", "healthz"]:
        assert (await client.get(page.url.join(link))).status_code == 200


@pytest.mark.skipif(not (shutil.which("promtool") or os.environ.get("CI")), reason="needs promtool: install prometheus")
async def test_promtool_accepts_the_metrics_of_several_jobs(tmp_path):
    sample = Sample(tmp_path, step=f"{MARKUP}\\\n")
    async with sample.job:
        await sample.job.checkpoint()
        answer = await client_of(dashboard(sample.job, Sample(name="not started").job)).get("/metrics")
    checked = subprocess.run(["promtool", "check", "metrics"], input=answer.content, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")
    assert answer.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert '"sums"' in answer.text and '"not started"' in answer.text


async def test_the_example_runs():
    async with Job(shop) as job:
        await until(lambda: job.metrics().steps["ledger"].records_in)
        assert (await read(client_of(dashboard(job)), "/api/jobs/shop/steps/revenue"))["parallelism"] == 4


def test_wrong_arguments_are_refused():
    with pytest.raises(FlowError, match="2 jobs named 'sums'"):
        dashboard(Sample().job, Sample().job)
    with pytest.raises(FlowError, match="not a list"):
        dashboard([Sample().job])


def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys; sys.modules['starlette'] = None; import flowlet.web"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "`web`, since starlette is missing" in done.stderr
