"""The dashboard under a prefix of a real nginx."""

import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from flowlet.web import dashboard
from tests.browser import in_browser
from tests.helpers import until
from tests.java import CACHE, HOST, free_ports, skip_unless_ci
from tests.web.parts import TOKEN, Sample, served
from tests.web.test_worker import url_of
from tests.web.tour import tour

pytestmark = [in_browser, pytest.mark.xdist_group("nginx")]

PREFIX = "/ops/flowlet"
JOB = 'flow.source(Quiet(1, 2), name="numbers").sink(ListSink())'

# One process, which stays the user that started it and writes only to its own folder.
_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {
        listen %(address)s;
        location %(prefix)s/ {
            proxy_pass %(upstream)s;
            proxy_set_header Host $http_host;
        }
        location / { return 404; }
    }
}
"""


@pytest.fixture
def nginx(tmp_path):
    """`nginx(upstream)` gives the dashboard's outer URL, with no trailing slash."""
    program = shutil.which("nginx") or shutil.which("nginx", path=f"/usr/sbin:{CACHE}/nginx/usr/sbin")
    if program is None:
        skip_unless_ci("these tests need nginx: apt-get install nginx, or let .ci/run unpack it")

    @asynccontextmanager
    async def in_front_of(upstream):
        address, folder = f"{HOST}:{free_ports(0)[0]}", tmp_path / "nginx"
        folder.mkdir()
        settings = {"address": address, "prefix": PREFIX, "upstream": upstream.rstrip("/") + "/"}
        (folder / "nginx.conf").write_text(_CONFIGURATION % settings)
        with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf"]) as process:
            try:
                # It writes the file once it listens.
                await until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
                assert process.poll() is None
                yield f"http://{address}{PREFIX}"
            finally:
                process.kill()

    return in_front_of


async def shows(page, text):
    await expect(page.get_by_role("main").get_by_text(text).first).to_be_visible()


async def is_live(page):
    await expect(page.get_by_role("banner").get_by_role("status")).to_have_text("Live")


async def opens_and_acts(page, url):
    await page.goto(url)
    assert page.url.startswith(f"{url}/")
    await page.get_by_label("Token").fill(TOKEN)
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="Checkpoint").press("Enter")
    await expect(page.get_by_role("status").filter(has_text="Checkpoint")).to_contain_text("took")


async def test_a_worker_has_its_pages_files_and_actions_under_a_prefix_that_nginx_strips(nginx, page, project):
    project.write(JOB)
    project.start("--http", "0", "--state", "state", env=os.environ | {"FLOWLET_TOKEN": TOKEN})
    requests, responses = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("response", lambda response: responses.append(response))
    async with nginx(url_of(project)) as url:
        await opens_and_acts(page, url)
        for link, text in tour("test", "numbers"):
            await page.get_by_role("link", name=link).first.press("Enter")
            await shows(page, text)
            if link == "numbers":
                await page.reload()
                await shows(page, text)
        await page.go_back()
        await shows(page, "Event loop lag")
        assert [each.url for each in responses if each.status >= 400 and each.status != 401] == []
    assert [each.url for each in requests if not each.url.startswith(url)] == []
    assert {"script", "stylesheet", "image"} <= {each.request.resource_type for each in responses if each.ok}
    assert "frame-ancestors 'self'" in responses[-1].headers["content-security-policy"]


async def test_a_mounted_dashboard_works_under_another_prefix_and_takes_a_502_for_an_outage(nginx, page, tmp_path):
    job, app, [port] = Sample(tmp_path).job, FastAPI(), free_ports(0)
    app.mount("/flowlet", dashboard(job, token=TOKEN))
    banner = page.get_by_role("alert").filter(has_text="is not live")
    await page.clock.install()
    async with job, nginx(f"http://{HOST}:{port}/flowlet") as url:
        async with served(app, port):
            await opens_and_acts(page, url)
            await is_live(page)
        async with page.expect_response(lambda response: response.status == 502):
            await page.clock.fast_forward(1000)
        await expect(banner).to_be_visible()
        await expect(page.get_by_text("Bad Gateway")).to_have_count(0)
        async with served(app, port):
            await page.clock.fast_forward(1000)
            await is_live(page)
            await expect(banner).to_be_hidden()


async def test_a_page_of_another_origin_can_neither_read_nor_act(nginx, page, tmp_path):
    job, seen = Sample(tmp_path).job, []
    inner = dashboard(job, token=TOKEN)

    async def app(scope, receive, send):
        seen.append(scope["method"])
        await inner(scope, receive, send)

    attempt = "([url, options]) => fetch(url, options).then((answer) => answer.status, () => 'blocked')"
    signed = {"headers": {"Authorization": f"Bearer {TOKEN}"}}
    async with job, served(app) as upstream, nginx(upstream) as url, served(FastAPI()) as other_site:
        await page.goto(other_site)
        for path, options in [
            ("jobs", signed),
            ("jobs/sums/stop", signed | {"method": "POST"}),
            ("jobs/sums/stop", {"method": "POST", "mode": "no-cors", "credentials": "include"}),
        ]:
            assert await page.evaluate(attempt, [f"{url}/api/{path}", options]) == "blocked"
        # Only the request without the token gets past the browser, and it is refused.
        assert seen == ["OPTIONS", "OPTIONS", "POST"]
        assert job.status == "running"


async def test_a_worker_without_a_token_still_refuses_other_hosts_and_actions(nginx, project):
    project.write(JOB)
    project.start("--http", "0")
    async with nginx(url_of(project)) as url, httpx.AsyncClient(base_url=url, trust_env=False) as client:
        hosts = {urlsplit(url).netloc: 200, "localhost": 200, "ops.example": 421}
        assert {host: (await client.get("api/jobs", headers={"Host": host})).status_code for host in hosts} == hosts
        assert (await client.post("api/jobs/test/stop")).status_code == 403
        for path in "metrics/", "api/jobs/test/series/?seconds=5":
            answer = await client.get(path, follow_redirects=True)
            assert (answer.status_code, answer.url) == (200, f"{url}/{''.join(path.rsplit('/', 1))}")
