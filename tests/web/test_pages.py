"""The pages, in a real browser."""

from itertools import combinations

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from flowlet import Flow, Job, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.web import dashboard
from tests.browser import in_browser
from tests.helpers import Gated, until
from tests.remote.test_observing import amid_a_download
from tests.web.parts import MARKUP, TOKEN, Sample, served

pytestmark = [in_browser, pytest.mark.xdist_group("dashboard pages")]


async def follow(page, name):
    await page.get_by_role("link", name=name).first.press("Enter")


async def test_every_page_works_under_a_prefix_and_shows_markup_as_text(page, tmp_path):
    sample = Sample(tmp_path, name=f"eu/{MARKUP}", step=MARKUP, on_error="dead_letter")
    sample.sink.describe = lambda: {MARKUP: MARKUP, "password": "hunter2-of-pages"}
    app = Starlette(routes=[Mount("/ops/flowlet", dashboard(sample.job))])
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.set_viewport_size({"width": 360, "height": 700})

    async def shows(selector, text):
        await expect(page.locator(selector).filter(has_text=text).first).to_be_visible()
        assert await page.locator("main img").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 360

    async with sample.job, served(app) as url:
        sample.source.add(1, MARKUP)
        await until(lambda: sample.sink.items)
        await sample.job.checkpoint()
        await page.goto(f"{url}/ops/flowlet")
        await shows("h1", f"eu/{MARKUP}")
        await follow(page, "Jobs")
        await shows("h3", f"eu/{MARKUP}")
        await expect(page.locator("[data-action]")).to_have_count(0)
        await page.locator("h3 a").click()
        await shows(".task a", MARKUP)
        await page.locator(".task a", has_text=MARKUP).press("Enter")
        await shows("h2.large", MARKUP)
        await shows(".card:has(.line)", "Records")
        await follow(page, "Checkpoints")
        await shows("tbody tr", "completed")
        await expect(page.locator("[data-key=History] .legend li")).to_have_text(["queue", "align", "encode", "write"])
        await follow(page, "Timeline")
        await shows(".events li", "running")
        await follow(page, "Errors")
        await page.locator("summary").press("Enter")
        await shows("details pre", MARKUP)
        await follow(page, "Configuration")
        await shows("dd", MARKUP)
        await shows("dd", "***")
        await follow(page, "Process")
        await shows(".card:has(.line)", "Memory")
    assert await page.evaluate("window.hacked") is None
    assert [each for each in requested if not each.startswith(f"{url}/ops/flowlet")] == []


async def test_the_token_opens_the_pages_and_the_actions(page, tmp_path):
    job = Sample(tmp_path, name="eu/sums").job
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    async def press(name, within="main"):
        await page.locator(within).get_by_role("button", name=name).press("Enter")

    async def sign_in(token):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")

    async with served(dashboard(job, token=TOKEN, savepoints=tmp_path / "saved")) as url:
        await page.goto(url)
        await sign_in("wrong")
        await expect(page.get_by_text("That token was refused")).to_be_visible()
        await sign_in(TOKEN)
        notice = page.locator("#notice")
        await press("Start")
        await press("Checkpoint")
        await expect(notice).to_contain_text("Checkpoint 1 took")
        await press("Savepoint")
        await page.get_by_label("Name").fill("../up")
        await page.keyboard.press("Enter")
        await expect(page.locator("dialog [role=alert]")).to_contain_text("savepoint's name has")
        await expect(page.get_by_label("Name")).to_have_value("../up")
        await page.get_by_label("Name").fill("before-upgrade")
        await page.keyboard.press("Enter")
        await expect(notice).to_contain_text("Saved to")
        await press("Stop")
        # In one go, so that the first dialog's close event comes when the second is open.
        cancel_and_stop = ["dialog [type=button]", "[data-action=stop]"]
        await page.evaluate("(all) => all.forEach((each) => document.querySelector(each).click())", cancel_and_stop)
        assert job.status == "running"
        await page.get_by_label("finish the job").check()
        await press("Stop", "dialog")
        await follow(page, "Jobs")
        await expect(page.locator("[data-key=Ended] .pill")).to_have_text("finished")
        await press("Sign out", "header.top")
        await expect(page.locator("main")).to_be_empty()
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["before-upgrade"]
    assert not any(TOKEN in each for each in requested)


async def test_backpressure_colours_the_graph_and_a_failure_is_named_at_the_top(page):
    sample = Sample(step=MARKUP, sink=Gated(), capacity=4, batch_size=2)
    for number in [1] * 20 + [0]:
        sample.source.add(number)
    async with served(dashboard(sample.job)) as url, sample.job:
        await page.goto(f"{url}/#/jobs/sums")
        await expect(page.locator(".task.bad")).to_contain_text(["backpressured"])
        await expect(page.locator(".task.bad a b").first).to_have_text("numbers")
        link = page.locator(".task a").first
        await link.focus()
        sample.sink.gate.set()
        with pytest.raises(StepError):
            await sample.job.wait()
        await expect(page.locator("main > :nth-child(2).finding.bad a")).to_have_text(MARKUP)
        await expect(page.locator(".task header")).to_have_text(["not running"] * 2)
        await expect(link).to_be_focused()


async def test_a_server_that_has_gone_is_reported_until_it_is_back(page):
    app = dashboard(Sample().job)
    await page.clock.install()
    async with served(app) as url:
        await page.goto(url)
        await expect(page.locator("#connection")).to_have_text("Live")
    await page.clock.fast_forward(1000)
    await expect(page.locator("#outage")).to_contain_text("is not live")
    await expect(page.locator("main")).to_have_class("stale")
    async with served(app, int(url.rpartition(":")[2])):
        await page.clock.fast_forward(1000)
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#outage")).to_be_hidden()


async def test_no_two_tasks_of_forty_steps_overlap(page):
    flow = Flow("wide")
    sources = [flow.source(IterableSource([])) for _ in range(4)]
    merged = sources[0]
    for number in range(9):
        branch = sources[number % 4].map(abs, chain="never" if number % 2 else "always")
        branch.sink(ListSink())
        merged = merged.union(branch).map(abs).filter(bool)
    merged.sink(ListSink())
    job = Job(flow)
    async with served(dashboard(job)) as url:
        await page.goto(f"{url}/#/jobs/wide")
        await expect(page.locator(".task a")).to_have_count(len(job._supervisor.plan.steps))
    boxes = await page.locator(".task").evaluate_all("all => all.map(task => task.getBoundingClientRect().toJSON())")
    assert len(job._supervisor.plan.steps) >= 40
    for a, b in combinations(boxes, 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]


async def test_the_theme_follows_the_system_until_it_is_switched(page):
    await page.emulate_media(color_scheme="dark")
    async with served(dashboard()) as url:
        await page.goto(url)
        await expect(page.locator("header.top")).to_have_css("background-color", "rgb(21, 27, 37)")
        await page.get_by_label("Switch between light and dark").click()
        await page.reload()
        await expect(page.locator("header.top")).to_have_css("background-color", "rgb(255, 255, 255)")


async def test_a_remote_shows_its_download_and_then_its_figures_and_uploads(page, tmp_path, monkeypatch):
    remote = (tmp_path / "remote").as_uri()
    async with amid_a_download(tmp_path, remote, monkeypatch) as job, served(dashboard(job)) as url:
        await page.goto(url)
        await expect(page.get_by_role("img", name="% downloaded")).to_be_visible()
    async with served(dashboard(job)) as url:
        await page.goto(f"{url}/#/jobs/test/checkpoints")
        await expect(page.locator("[data-key=Remote]")).to_contain_text(remote)
        await expect(page.locator("[data-key=History] .legend")).to_contain_text("upload")
        await expect(page.locator("[data-key=Download]")).to_have_count(0)
