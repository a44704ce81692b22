"""The clicks example's answers, and its page."""

import asyncio
import signal
import sys
from importlib import import_module
from itertools import repeat

import httpx
import pytest
from playwright.async_api import expect

from tests.browser import in_browser
from tests.embedding.parts import fill
from tests.embedding.server import needs_clicks, serving
from tests.helpers import until
from tests.web.parts import served

pytestmark = [needs_clicks, pytest.mark.xdist_group("clicks")]

NOT_LIVE = "Not live. Trying again…"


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
        await client.get("/summary"),
        await client.get("/healthz"),
    ]
    assert [answer.status_code for answer in answers] == [503] * 4


async def test_the_service_has_its_jobs_dashboard(client):
    assert [job["name"] for job in (await client.get("/flowlet/api/jobs")).json()["jobs"]] == ["clicks"]


async def test_bad_clicks_get_422_and_leave_the_job_running(clicks, client):
    blanks = [b'""', b'" "', b'"\\t\\n"', b'"\\u00a0\\u3000"']
    pages = [*blanks, b"7", b"NaN", b"null", b"[]", b'"\\ud800"', b'"' + b"x" * 201 + b'"', b""]
    async with clicks.job:
        for page in pages:
            body, headers = b'{"page": %b}' % page, {"Content-Type": "application/json"}
            assert (await client.post("/clicks", content=body, headers=headers)).status_code == 422
        assert (await client.get("/healthz")).status_code == 200
    assert (await client.get("/counts")).json() == []


async def test_the_summary_has_the_latest_five_clicks_while_the_job_runs_and_the_stream_has_them_all(clicks, client):
    pages = [f" /{number}" for number in range(7)]
    async with clicks.job:
        streamed = asyncio.create_task(client.get("/live/clicks"))
        await until(lambda: clicks.feed.subscribers)
        assert (await client.get("/summary")).json() == {"top": [], "latest": []}
        for page in pages:
            await client.post("/clicks", json={"page": page})
        await clicks.latest.get(clicks.LATEST, fresh=True)
        assert (await client.get("/summary")).json()["latest"] == pages[::-1][:5]
    assert (await client.get("/summary")).status_code == 503
    assert (await streamed).text == "".join(f'data: "{page}"\n\n' for page in pages)


async def click(page, name):
    await page.get_by_label("Page").fill(name)
    await page.keyboard.press("Enter")


async def says(page, text):
    await expect(page.get_by_role("status").get_by_text(text, exact=True)).to_be_visible()


@in_browser
async def test_the_page_shows_clicks_as_text_refuses_a_blank_name_and_links_to_the_dashboard(page, clicks):
    markup, posted = "<img src=x> & <b>é</b>", []
    page.on("request", lambda request: request.method == "POST" and posted.append(request.post_data_json["page"]))
    async with clicks.job, served(clicks.app) as url:
        await page.goto(url)
        for name in "/home", markup, markup:
            await click(page, name)
            await says(page, "Saved.")
        for name in "", "  ":
            await click(page, name)
            await expect(page.locator("#answer")).to_be_empty()
        await expect(page.locator("#top td")).to_have_text([markup, "2", "/home", "1"])
        await expect(page.locator("#latest li")).to_have_text([markup, markup, "/home"])
        assert await page.locator("img, b").count() == 0
        assert posted == ["/home", markup, markup]
        await page.get_by_role("link", name="Dashboard").click()
        await expect(page.get_by_role("heading", name="clicks").first).to_be_visible()
        assert page.url.startswith(f"{url}/flowlet/")


@in_browser
async def test_the_page_is_live_only_while_the_server_answers_and_the_job_runs(page, clicks):
    silent, over = False, asyncio.Event()

    async def app(scope, receive, send):
        if silent:
            await over.wait()
        await clicks.app(scope, receive, send)

    async def comes_to_say(text):
        while await page.locator("#connection").text_content() != text:
            await page.clock.fast_forward(500)

    await page.clock.install()
    async with asyncio.timeout(60), served(app) as url, clicks.job:
        await page.goto(url)
        await comes_to_say("Live")
        silent = True
        await comes_to_say(NOT_LIVE)
        over.set()
        await comes_to_say("Live")
        await clicks.job.stop()
        await comes_to_say(NOT_LIVE)
        await click(page, "/a")
        await says(page, "clicks are not being taken, and this one was not counted")


@in_browser
async def test_saved_is_said_only_of_the_last_click_and_only_on_the_services_word(page, clicks):
    held = []
    await page.route("**/clicks", lambda route: held.append(route))
    async with clicks.job, served(clicks.app) as url:
        await page.goto(url)
        for _ in range(2):
            await page.get_by_role("button").press("Enter")
        await until(lambda: len(held) == 2)
        await held[0].continue_()
        await expect(page.locator("#latest li")).to_have_text(["/home"])
        await says(page, "Saving…")
        await held[1].fulfill(status=200, content_type="text/html", body="<h1>A proxy's sign-in page</h1>")
        await says(page, "No answer, so it is unknown whether this click was counted.")


@in_browser
@pytest.mark.parametrize(
    ("stop", "count"),
    [(signal.SIGINT, 10), pytest.param(signal.SIGTERM, 1, marks=pytest.mark.soak)],
    ids=["SIGINT", "SIGTERM"],
)
async def test_many_tabs_work_at_once_and_do_not_hold_up_a_clean_shutdown(page, tmp_path, stop, count):
    with serving(tmp_path) as server:  # With no graceful timeout, an open response would keep it from ending.
        tabs = [page, *await asyncio.gather(*(page.context.new_page() for _ in range(count - 1)))]

        async def in_each(act):
            return await asyncio.gather(*map(act, tabs))

        await in_each(lambda tab: tab.goto(server.url))
        assert await in_each(lambda tab: tab.evaluate("document.visibilityState")) == ["visible"] * count
        await in_each(lambda tab: tab.get_by_role("button").press("Enter"))
        await in_each(lambda tab: expect(tab.get_by_role("status")).to_have_text(["Live", "Saved."]))
        await in_each(lambda tab: expect(tab.locator("#top td")).to_have_text(["/home", str(count)]))
        server.process.send_signal(stop)
        await in_each(lambda tab: says(tab, NOT_LIVE))
        server.wait()
    assert "Application shutdown complete" in server.log
    assert "Traceback" not in server.log and "ERROR" not in server.log
