"""The clicks example's answers, and its page."""

import sys
from importlib import import_module
from itertools import repeat

import httpx
import pytest
from playwright.async_api import expect

from tests.browser import in_browser
from tests.embedding.parts import fill
from tests.embedding.server import needs_clicks, serving

pytestmark = needs_clicks


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    monkeypatch.setenv("CLICKS_STATE", str(tmp_path))
    yield import_module("examples.clicks.app")
    del sys.modules["examples.clicks.app"], sys.modules["examples.clicks.job"]


@pytest.fixture
async def client(clicks):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(clicks.app), base_url="http://clicks") as client:
        yield client


async def test_an_overloaded_service_answers_429_and_does_not_count_that_click(clicks, client):
    async with clicks.job, clicks.feed.subscribe(when_full="block"):
        await fill(clicks.job, clicks.inbox, repeat("/a"))
        refused = await client.post("/clicks", json={"page": "/b"})
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert (await client.get("/count", params={"page": "/b"})).json() == {"page": "/b", "count": 0}
    assert [row["page"] for row in (await client.get("/top")).json()] == ["/a"]


async def test_a_service_whose_job_is_not_running_answers_503(client):
    answers = [
        await client.post("/clicks", json={"page": "/a"}),
        await client.get("/top"),
        await client.get("/healthz"),
    ]
    assert [answer.status_code for answer in answers] == [503] * 3


async def test_the_service_has_its_jobs_dashboard(client):
    assert [job["name"] for job in (await client.get("/flowlet/api/jobs")).json()["jobs"]] == ["clicks"]


async def test_bad_clicks_get_422_and_leave_the_job_running(clicks, client):
    pages = [b'""', b"7", b"NaN", b"null", b"[]", b'"\\ud800"', b'"' + b"x" * 201 + b'"', b""]
    async with clicks.job:
        for page in pages:
            body, headers = b'{"page": %b}' % page, {"Content-Type": "application/json"}
            assert (await client.post("/clicks", content=body, headers=headers)).status_code == 422
        assert (await client.get("/healthz")).status_code == 200
    assert (await client.get("/counts")).json() == []


@in_browser
async def test_the_page_shows_clicks_live_and_as_text(page, tmp_path):
    markup = "<img src=x> & <b>é</b>"
    with serving(tmp_path) as server:
        async with page.expect_response("**/live/clicks"):
            await page.goto(server.url)
        for name in "/home", markup, markup:
            await page.get_by_label("Page").fill(name)
            async with page.expect_response("**/clicks"):
                await page.get_by_role("button").click()
        await expect(page.locator("#top td")).to_have_text([markup, "2", "/home", "1"])
        await expect(page.locator("#latest li")).to_have_text([markup, markup, "/home"])
        assert await page.locator("img, b").count() == 0
