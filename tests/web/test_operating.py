"""What an operator sees in a real browser when records fail, actions wait or are not possible, and workers end."""

import asyncio
import re
import shutil
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

from flowlet.web import dashboard
from tests.browser import in_browser
from tests.helpers import Gated, until
from tests.web.parts import TOKEN, Sample, served
from tests.web.test_worker import JOB, url_of

pytestmark = [in_browser, pytest.mark.xdist_group("dashboard operating")]

WHO = pytest.mark.parametrize("who", ["job", "follower"])
# The words that a line break has cut in two. Code is left out, since a path or a URL may be longer than a line.
BROKEN_WORDS = """() => [...document.querySelectorAll("th, td, td *, dt, dd, h2")].flatMap((cell) =>
    [...cell.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE).flatMap((node) =>
      [...node.data.matchAll(/\\w+/g)].filter(({ 0: word, index }) => {
        const range = new Range();
        range.setStart(node, index);
        range.setEnd(node, index + word.length);
        return range.getClientRects().length > 1;
      }).map(([word]) => word)))"""


@pytest_asyncio.fixture(autouse=True, loop_scope="module")
async def signed_in_and_quick(page):
    await page.add_init_script(f"""
        sessionStorage.setItem("flowlet token /", "{TOKEN}");
        const later = setTimeout;
        window.setTimeout = (call, ms) => later(call, ms === 1000 ? 100 : ms);
    """)


@asynccontextmanager
async def shown(page, who, folder, **options):
    """Gives the sample that does the work, while the page shows it or its follower."""
    samples = [Sample(folder, shared=who == "follower", **options) for _ in range(1 if who == "job" else 2)]
    async with AsyncExitStack() as stack:
        for sample in samples:
            await stack.enter_async_context(sample.job)
        app = dashboard(samples[-1].job, token=TOKEN, savepoints=folder / "saved")
        await page.goto(await stack.enter_async_context(served(app)))
        yield samples[0]


def button(page, name):
    return page.locator("main").get_by_role("button", name=name)


async def follow(page, name):
    await page.get_by_role("link", name=name).first.press("Enter")


async def ask_for(page, action, **typed):
    await button(page, action).press("Enter")
    for label, text in typed.items():
        await page.get_by_label(label).fill(text)
    await page.locator("dialog").get_by_role("button", name=action).press("Enter")


def tile(page, name):
    return page.locator(".tiles > div", has=page.get_by_text(name, exact=True)).locator("dd")


@WHO
async def test_dead_letters_are_found_counted_and_whole_and_stay_while_they_are_read(page, tmp_path, who, monkeypatch):
    monkeypatch.setattr("flowlet.core.rejects.Rejects.wanted", True)
    record = {f"field {n}": n for n in range(11)} | {"zip": "n/a"}
    async with shown(page, who, tmp_path, on_error="dead_letter") as sample:
        sample.source.add(record)
        await expect(page.locator(".finding h2")).to_have_text("divide · 100% of its records fail")
        await expect(page.locator(".task.bad")).to_contain_text("100% fail")
        for place in "Jobs", "sums":
            await expect(tile(page, "Failed")).to_have_text(re.compile("^1in all"))
            await expect(tile(page, "Records out")).to_have_text("0/s0 in all")
            await follow(page, place)
            await expect(page.locator("main h1")).to_have_text(place)
        await follow(page, "Errors 1")
        await page.locator("summary").press("Enter")
        sample.source.add(*["x" * 9000] * 50)
        await expect(page.get_by_role("link", name="Errors 51")).to_be_visible()
        await expect(page.locator("details[open] pre").first).to_have_text(repr(record))
        await page.locator("details[open] summary").press("Enter")
        await expect(page.locator("details")).to_have_count(20)
        await expect(page.locator("details").first).to_contain_text("more than 8,000 characters")


async def test_a_button_that_cannot_work_is_disabled_and_says_what_is_missing(page, tmp_path):
    async with Sample(tmp_path).job as job:
        for options, disabled, reason in [
            ({}, ["Checkpoint", "Savepoint", "Stop"], "give it token=, or FLOWLET_TOKEN"),
            ({"token": TOKEN}, ["Savepoint"], "give it savepoints=, or --http-savepoints"),
        ]:
            async with served(dashboard(job, **options)) as url:
                await page.goto(url)
                await expect(page.locator("main button:disabled")).to_have_text(disabled)
                await expect(page.locator(".obstacles")).to_contain_text(reason)


async def test_a_job_that_has_finished_for_good_has_no_start_until_its_directory_is_emptied(page, tmp_path):
    async with Sample(tmp_path).job as earlier:
        await earlier.stop(drain=True)
    async with served(dashboard(job := Sample(tmp_path).job, token=TOKEN)) as url:
        await page.goto(url)
        await button(page, "Start").press("Enter")  # A new process has yet to read its store.
        await expect(page.locator("#notice")).to_contain_text("has finished for good")
        await expect(page.locator(".obstacles")).to_contain_text("No Start. The job 'sums' has finished for good")
        await expect(button(page, "Start")).to_have_count(0)
        shutil.rmtree(tmp_path / "state")
        await button(page, "Start").press("Enter")
        await expect(page.locator("#notice")).to_have_text("The job is running")
        await job.stop()


@WHO
async def test_a_savepoint_under_backpressure_shows_its_progress_and_then_its_path(page, tmp_path, who):
    async with shown(page, who, tmp_path, sink=Gated(), batch_size=1) as sample:
        sample.source.add(1, 2, 3)
        await until(lambda: sample.sink.calls)
        await follow(page, "Timeline")
        await ask_for(page, "Savepoint", Name="slow")
        progress = page.locator("[data-key='Taking a savepoint']")
        await expect(progress).to_contain_text("3 records still on the way. It waits for out.")
        await expect(page.locator(".events li").first).to_contain_text("under way")
        sample.sink.gate.set()
        await expect(page.locator(".events li").first).to_contain_text(f"and is in {tmp_path}/saved/slow")
        await expect(progress).to_have_count(0)


async def test_a_stop_shows_its_progress_and_that_it_timed_out_and_cost_a_savepoint(page, tmp_path):
    async with shown(page, "job", tmp_path, sink=Gated()) as sample:
        sample.source.add(1)
        await until(lambda: sample.sink.calls)
        await follow(page, "Timeline")
        await ask_for(page, "Savepoint", Name="doomed")
        await expect(page.locator("[data-key='Taking a savepoint']")).to_be_visible()
        await ask_for(page, "Stop", Seconds="600")
        await expect(page.locator("[data-key=Stopping]")).to_contain_text(re.compile("times out in .*waits for out"))
        await sample.job.stop(timeout=0)
        await expect(page.locator("header.job")).to_contain_text("The stop timed out")
        await expect(page.locator(".events li")).to_contain_text(["The stop timed out. Records", "failed after"])
        await button(page, "Savepoint").press("Enter")
        await expect(page.get_by_label("Name")).to_have_value("doomed")


async def test_the_link_holds_the_view(page, tmp_path):
    async with shown(page, "job", tmp_path):
        await follow(page, "1 hour")
        await expect(page.locator(".spans [aria-current]")).to_have_text("1 hour")
        await follow(page, "divide")
        await expect(page.locator("h2.large")).to_have_text("divide")
        async with page.expect_request("**/steps/divide/series?seconds=3600"):
            await page.reload()
        await expect(page.locator(".spans [aria-current]")).to_have_text("1 hour")
        await follow(page, "Timeline")
        await page.reload()
        await expect(page.locator("main nav [aria-current]")).to_have_text("Timeline")
        assert page.url.endswith("#/jobs/sums/timeline?span=3600")


@pytest.mark.parametrize("width", [360, pytest.param(660, marks=pytest.mark.soak)])
async def test_a_narrow_page_shows_the_bottleneck_in_legible_text_and_breaks_no_word(page, tmp_path, width):
    await page.set_viewport_size({"width": width, "height": 700})
    options = {"step": "normalise_the_addresses", "sink": Gated(), "capacity": 2, "batch_size": 1, "chaining": False}
    async with shown(page, "job", tmp_path, **options) as sample:
        for _ in range(20):
            sample.source.add(1)
        bottleneck = page.locator("[data-bottleneck]", has_text="sink")
        await expect(bottleneck).to_be_visible()
        box = await bottleneck.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width
        sizes = "all => all.map(each => parseFloat(getComputedStyle(each).fontSize))"
        assert min(await page.locator(".task small, .task b").evaluate_all(sizes)) >= 12
        brand, theme = [await page.locator(each).bounding_box() for each in (".brand", "#theme")]
        assert theme["y"] < brand["y"] + brand["height"]
        await sample.job.checkpoint()
        for tab, card in ("Overview", "Steps"), ("Checkpoints", "History"), ("Configuration", "Job"):
            await follow(page, tab)
            await expect(page.locator(f"[data-key={card}]")).to_be_visible()
            assert await page.evaluate(BROKEN_WORDS) == []
            assert await page.evaluate("document.documentElement.scrollWidth") == width
        sample.sink.gate.set()


async def started(project, *flags):
    (project.folder / "ready").unlink(missing_ok=True)
    worker = project.start("--state", "state", "--token", TOKEN, *flags)
    return worker, await asyncio.to_thread(url_of, project)


async def test_a_workers_stop_looks_unlike_a_kill_and_the_next_run_shows_both(page, project):
    project.write(JOB)
    worker, url = await started(project, "--http", "0")
    same_port = "--http", url.strip("/").rpartition(":")[2]
    await page.goto(f"{url}#/jobs/test/timeline")
    await expect(page.locator("#connection")).to_have_text("Live")
    worker.kill()
    await expect(page.locator("#connection")).to_have_text("Offline")
    worker, _ = await started(project, *same_port)
    await expect(page.locator(".events .pill")).to_have_text(["running", "starting", "killed", "running", "starting"])
    await ask_for(page, "Stop")
    assert await asyncio.to_thread(worker.wait, 60) == 0
    await page.wait_for_event("requestfailed")
    await expect(page.locator("#connection")).to_have_text("Stopped")
    await expect(page.locator("#outage")).to_contain_text("run the same flowlet run command")
    await expect(page.locator("header.job .pill")).to_have_text("stopped")
    await started(project, *same_port)
    await expect(page.locator(".events .pill")).to_contain_text(["running", "stopped", "stopping", "killed"])
    await expect(page.locator("#outage")).to_be_hidden()


@pytest.mark.soak
async def test_workers_that_stay_up_are_stopped_started_and_drained_from_the_page(page, project):
    project.write("flow.source(Quiet(1, 2)).rebalance().for_each(str)")
    worker, url = await started(project, "--http", "0", "--workers", "2", "--stay-up", "--http-savepoints", "saved")
    await page.goto(f"{url}#/jobs/test/timeline")
    await ask_for(page, "Savepoint", Name="both")
    await expect(page.locator(".events li").first).to_contain_text("saved/both")
    await ask_for(page, "Stop")
    await button(page, "Start").press("Enter")
    await expect(page.locator(".events .pill")).to_contain_text(["running", "starting", "stopped", "savepoint"])
    (project.folder / "end").touch()
    await expect(page.locator(".obstacles")).to_contain_text("finished for good")
    worker.send_signal(signal.SIGTERM)
    await expect(page.locator("#connection")).to_have_text("Finished")
    assert await asyncio.to_thread(worker.wait, 60) == 0
