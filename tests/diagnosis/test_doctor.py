"""`flowlet doctor`, against the real dashboard and against servers that are something else."""

import asyncio
import re
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from itertools import count

import pytest
from click.testing import CliRunner
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Mount

from flowlet import Flow, Job
from flowlet.cli import main
from flowlet.connectors.memory import IterableSource
from flowlet.web import dashboard
from flowlet.web.server import serving
from tests.cli.conftest import project
from tests.helpers import Gated, Scripted

from .parts import Discard, finding, hurried

__all__ = ["project"]

TOKEN = "a-token-for-the-doctor"


@asynccontextmanager
async def served(app, tls=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with serving(app, listener, tls):
            yield f"127.0.0.1:{listener.getsockname()[1]}"


async def doctor(*arguments, token=None):
    result = await asyncio.to_thread(CliRunner().invoke, main, ["doctor", *arguments], env={"FLOWLET_TOKEN": token})
    assert isinstance(result.exception, SystemExit | None)
    return result.exit_code, " ".join(result.output.split())


def idle_job(name="calm"):
    flow = Flow(name)
    flow.source(Scripted()).sink(Discard())
    return Job(flow)


async def test_a_healthy_job_is_found_under_a_prefix_in_any_form_of_its_address():
    async with idle_job() as job, served(Starlette(routes=[Mount("/ops/my jobs", dashboard(job))])) as address:
        for url in ("http://{}/ops/my jobs", "{}/ops/my%20jobs/#/job/calm", "http://{}/ops/my%20jobs/api/jobs?a=1"):
            assert await doctor(url.format(address)) == (0, "calm (running): no findings")
        code, output = await doctor(address)
        assert code == 3 and "404" in output and "the path under which it is mounted" in output


async def test_findings_are_printed_for_each_job_and_names_stay_text():
    flow, name = Flow("[bold]jam\x1b[2J"), "<b>out</b>\x1b]0;title\x07\n\u202e\x9b"
    flow.source(IterableSource(count())).sink(Gated(), name=name)
    async with hurried(flow) as job, idle_job() as calm, served(dashboard(job, calm)) as address:
        found = await finding(job, "backpressure")
        code, output = await doctor(address)
    assert code == 1 and output.isprintable()
    assert output.startswith(r"[bold]jam\x1b[2J (running): 1 finding 1. <b>out</b>\x1b]0;title\x07\n\u202e\x9b: back")
    assert "Evidence: It is in write" in output and f"Advice: {found.advice} calm (running): no findings" in output


async def test_the_token_comes_from_the_option_or_the_environment_and_is_never_printed():
    async with idle_job() as job, served(dashboard(job, token=TOKEN)) as address:
        assert (await doctor(address, "--token", TOKEN))[0] == (await doctor(address, token=TOKEN))[0] == 0
        code, output = await doctor(address)
        assert code == 3 and "it needs a token" in output
        code, output = await doctor(address, token="mistyped-secret")
        assert code == 3 and "the token was refused" in output and "mistyped" not in output
        code, output = await doctor(f"https://{address}")
        assert code == 3 and "use http://" in output


async def test_tls_needs_a_certificate_that_is_trusted(tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)
    async with idle_job() as job, served(dashboard(job), tls) as address:
        assert (await doctor(f"https://{address}", "--ca-file", cert))[0] == 0
        for arguments, expected in [
            ([f"https://{address}"], (3, "--ca-file")),
            ([address], (3, "use https://")),
            ([f"https://{address}", "--ca-file", key], (2, "no certificate in PEM form")),
            ([address, "--ca-file", cert], (2, "needs an https:// URL")),
        ]:
            code, output = await doctor(*arguments)
            assert code == expected[0] and expected[1] in output


async def test_a_page_that_is_not_a_dashboard_is_called_that():
    answers = {
        "html": (HTMLResponse("<h1>Welcome</h1>"), "no flowlet dashboard"),
        "list": (JSONResponse([1]), "no flowlet dashboard"),
        "flink": (JSONResponse({"jobs": [{"id": "a1", "status": "RUNNING"}]}), "no flowlet dashboard"),
        "numbers": (JSONResponse({"jobs": [{"name": 1, "status": 2, "findings": []}]}), "no flowlet dashboard"),
        "login": (RedirectResponse("/sign-in"), "307 Temporary Redirect, to /sign-in"),
        "proxy": (Response(status_code=502), "502 Bad Gateway"),
    }
    async with served(Starlette(routes=[Mount(f"/{path}", app) for path, (app, _) in answers.items()])) as address:
        for path, (_, expected) in answers.items():
            code, output = await doctor(f"{address}/{path}")
            assert code == 3 and expected in output


async def test_a_port_that_refuses_or_stays_silent_is_unreachable():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{own.getsockname()[1]}"
        code, output = await doctor(address)
        assert code == 3 and f"cannot connect to {address}" in output and "--http PORT" in output
        own.listen()
        code, output = await doctor(address, "--timeout", "0.05")
        assert code == 3 and "did not answer within 0.05 s" in output


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://[::1", "http://a b", "8080", "me:pw@[::1"]
)
async def test_what_is_no_address_is_a_usage_error(url, monkeypatch):
    monkeypatch.delattr(sys.modules["flowlet.cli.doctor"], "_fetch")  # Nothing is to be contacted.
    code, output = await doctor(url)
    assert code == 2 and "such as http://127.0.0.1:8080" in output


def test_it_asks_a_real_worker(project):
    project.write("source = Quiet(1)\nflow.source(source, name='in').sink(ListSink())\nsource.problem = 'no broker'")
    project.start("--http", "0")
    project.wait_for_file("ready")
    result = CliRunner().invoke(main, ["doctor", re.search(r"the dashboard is at (\S+)", project.log)[1]])
    assert result.exit_code == 1 and result.output.startswith("test (unhealthy): 1 finding\n\n1. in: ")
