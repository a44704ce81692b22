"""Acting on a job, and who may."""

import asyncio
import shutil

import pytest

from flowlet import FlowError
from flowlet.web import dashboard
from tests.helpers import until
from tests.web.parts import TOKEN, Sample, client_of

ACTIONS = ["checkpoint", "savepoint", "stop", "start"]


async def test_without_a_token_nothing_can_be_changed(tmp_path):
    job = Sample(tmp_path).job
    client = client_of(dashboard(job, savepoints=tmp_path), "any")
    async with job:
        assert [(await client.post(f"/api/jobs/sums/{action}")).status_code for action in ACTIONS] == [403] * 4
        listing = (await client.get("/api/jobs")).json()
    assert (listing["read_only"], listing["jobs"][0]["status"], listing["jobs"][0]["actions"]) == (True, "running", [])


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"headers": {"Authorization": f"Bearer {TOKEN[:-1]}"}},
        {"headers": {"Authorization": b"Bearer \xe9"}},
        {"headers": {"Authorization": f"Basic {TOKEN}"}},
        {"headers": {"Cookie": f"token={TOKEN}"}},
        {"params": {"token": TOKEN}},
    ],
)
async def test_a_token_guards_every_route_but_the_probes_and_the_empty_page(given):
    app = dashboard(Sample().job, token=TOKEN)
    client, let_in = client_of(app), set()
    for route in app.routes:
        path = route.path.format(job="sums", step="divide")
        method = "POST" if path.endswith(tuple(ACTIONS)) else "GET"
        if (await client.request(method, path, **given)).status_code != 401:
            let_in.add(path)
    assert let_in == {"/", "/static", "/healthz", "/readyz"}


@pytest.mark.parametrize("token", ["", "two words", "line\n", "é", b"bytes"])
def test_a_token_that_no_header_can_carry_is_refused(token):
    with pytest.raises(FlowError, match="printable ASCII"):
        dashboard(token=token)


async def test_no_answer_invites_another_site_in():
    client = client_of(dashboard(token=TOKEN))
    for path in "/", "/static/main.js", "/api/jobs", "/nothing":
        headers = (await client.get(path, headers={"Origin": "https://other.example"})).headers
        assert "default-src 'none'; script-src 'self';" in headers["Content-Security-Policy"]
        assert "Access-Control-Allow-Origin" not in headers and "Set-Cookie" not in headers


async def test_a_job_is_started_checkpointed_saved_stopped_and_resumed_elsewhere(tmp_path):
    sample = Sample(tmp_path)
    client = client_of(dashboard(sample.job, token=TOKEN, savepoints=tmp_path / "saved"), TOKEN)

    async def post(action, **body):
        return (await client.post(f"/api/jobs/sums/{action}", json=body)).json()

    assert await post("start") == {"status": "running"}
    assert "while the status of 'sums' is running" in (await post("start"))["error"]
    sample.source.add(1)
    await until(lambda: sample.sink.items)
    assert (await post("checkpoint"))["id"] == 1
    saved = await post("savepoint")
    assert [str(path) for path in (tmp_path / "saved").iterdir()] == [saved["path"]]
    assert await post("stop") == {"status": "stopped"}
    assert await post("start") == {"status": "running"}
    assert await post("stop", drain=True, timeout=30) == {"status": "finished"}

    resumed = Sample(tmp_path / "elsewhere", from_savepoint=saved["path"])
    resumed.source.add(1)
    resumed.source.add(2)
    async with resumed.job:
        await until(lambda: resumed.sink.items)
    assert resumed.sink.items == [6]


async def test_savepoints_go_only_under_the_folder(tmp_path):
    job, folder, outside = Sample(tmp_path).job, tmp_path / "saved", tmp_path / "outside"
    folder.mkdir()
    outside.mkdir()
    (folder / "link").symlink_to(outside)
    client = client_of(dashboard(job, token=TOKEN, savepoints=folder), TOKEN)
    names = {"../outside": 400, str(outside): 400, "..": 400, "": 400, "a/b": 400, "a\n": 400, "x" * 200: 400}
    async with job:
        for name, status in [*names.items(), ("link", 409), ("~good", 200), ("~good", 409)]:
            assert (await client.post("/api/jobs/sums/savepoint", json={"name": name})).status_code == status, name
        unconfigured = await client_of(dashboard(job, token=TOKEN), TOKEN).post("/api/jobs/sums/savepoint")
    assert "no folder for savepoints" in unconfigured.json()["error"]
    assert (sorted(path.name for path in folder.iterdir()), list(outside.iterdir())) == (["link", "~good"], [])


async def test_a_bad_body_is_refused_and_the_job_goes_on():
    job = Sample().job
    client = client_of(dashboard(job, token=TOKEN), TOKEN)
    bodies = [b"{", b"[]", b'{"drian": true}', b'{"drain": "no"}', b'{"timeout": true}', b'{"timeout": -1}']
    async with job:
        assert {(await client.post("/api/jobs/sums/stop", content=body)).status_code for body in bodies} == {400}
        assert (await client.post("/api/jobs/sums/stop", content=b" " * 5000)).status_code == 413
        assert "has no checkpoints" in (await client.post("/api/jobs/sums/checkpoint")).json()["error"]
        assert job.status == "running"


async def test_a_body_of_no_stated_length_is_read_only_up_to_the_limit():
    async def endless():
        while True:
            yield b" " * 1000

    client = client_of(dashboard(Sample().job, token=TOKEN), TOKEN)
    refused = await client.post("/api/jobs/sums/stop", content=endless())
    assert (refused.status_code, "4,096 bytes" in refused.json()["error"]) == (413, True)


async def test_a_start_that_fails_answers_with_the_cause(tmp_path):
    client = client_of(dashboard(Sample(tmp_path).job, token=TOKEN), TOKEN)
    async with Sample(tmp_path).job:
        answer = await client.post("/api/jobs/sums/start")
    assert answer.status_code == 500 and "in use" in answer.json()["error"]


async def test_a_finished_job_answers_a_start_with_a_notice_and_offers_one_once_its_remote_is_emptied(tmp_path):
    job = Sample(tmp_path, remote=(tmp_path / "remote").as_uri()).job
    client = client_of(dashboard(job, token=TOKEN), TOKEN)
    async with job:
        await job.stop(drain=True)
    answer = await client.post("/api/jobs/sums/start")
    assert answer.status_code == 200 and "finished for good" in answer.json()["notice"]
    await job.wait()
    assert "start" not in (await client.get("/api/jobs/sums")).json()["actions"]
    for folder in "state", "remote":
        shutil.rmtree(tmp_path / folder)
    assert "start" in (await client.get("/api/jobs/sums")).json()["actions"]
    assert (await client.post("/api/jobs/sums/start")).json() == {"status": "running"}
    await job.stop()


async def test_a_start_outlives_its_request_and_ends_with_the_apps_lifespan():
    sample, connected = Sample(), asyncio.Event()
    sample.sink.open = connected.wait
    app = dashboard(sample.job, token=TOKEN)
    async with app.router.lifespan_context(app):
        request = asyncio.create_task(client_of(app, TOKEN).post("/api/jobs/sums/start"))
        await until(lambda: sample.job.status == "starting")
        request.cancel()
        await asyncio.wait([request])
        connected.set()
        await until(lambda: sample.job.status == "running")
    assert sample.job.status == "stopped"
