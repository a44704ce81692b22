"""`flowlet run --http`."""

import os
import re
import signal
import socket
import ssl
import subprocess

import httpx
import pytest
from click.testing import CliRunner

from flowlet.cli import main
from tests.web.parts import TOKEN

JOB = "flow.source(Quiet(1, 2)).sink(ListSink())"


def url_of(project):
    project.wait_for_file("ready")
    return re.search(r"the dashboard is at (\S+)", project.log)[1]


def test_by_default_it_is_read_only_on_loopback_and_a_signal_stops_it_cleanly(project):
    project.write(JOB)
    worker = project.start("--http", "0", "--state", "state")
    with httpx.Client(base_url=url_of(project), trust_env=False) as client:
        assert client.base_url.host == "127.0.0.1"
        assert client.get("api/jobs").json()["jobs"][0]["status"] == "running"
        assert client.post("api/jobs/test/stop").status_code == 403
        hosts = {"localhost:1": 200, "[::1]": 200, "other.example": 421, "127.0.0.1.other.example": 421, "": 421}
        assert {host: client.get("api/jobs", headers={"Host": host}).status_code for host in hosts} == hosts
        assert "test (running)" in CliRunner().invoke(main, ["doctor", str(client.base_url)]).output
        worker.send_signal(signal.SIGTERM)  # With the connection still open.
        assert worker.wait(60) == 0
    assert "test stopped after" in project.log and "Traceback" not in project.log


def test_with_a_token_and_tls_it_takes_a_savepoint_and_stops_on_request(project):
    cert, key = project.folder / "cert.pem", project.folder / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    project.write(JOB)
    flags = ["--state", "state", "--http-savepoints", "saved", "--tls-cert", cert, "--tls-key", key]
    worker = project.start("--http", "0", "--log-level", "debug", *flags, env=os.environ | {"FLOWLET_TOKEN": TOKEN})
    trust = ssl.create_default_context(cafile=cert)
    options = {"base_url": url_of(project), "verify": trust, "trust_env": False, "timeout": 60}
    with httpx.Client(**options) as client, httpx.Client(**options) as idle:
        assert [idle.get(path).status_code for path in ("api/jobs", "metrics", "readyz")] == [401, 401, 200]
        client.headers.update({"Authorization": f"Bearer {TOKEN}", "Host": "behind.a.proxy"})
        assert client.get("api/jobs/test").json()["actions"] == ["checkpoint", "savepoint", "stop"]
        assert client.post("api/jobs/test/savepoint", json={"name": "one"}).status_code == 200
        assert client.post("api/jobs/test/stop").json() == {"status": "stopped"}
        assert worker.wait(60) == 0
    assert "ERROR" not in project.log and "Warning" not in project.log
    assert (project.folder / "saved" / "one").is_dir() and TOKEN not in project.log


@pytest.mark.parametrize(("cured", "code"), [(True, 0), (False, 1)])
def test_a_worker_that_stays_up_exits_with_the_code_of_its_last_run(project, cured, code):
    project.write("flow.source(Quiet(1)).map(lambda n: n / Path('cured').exists()).sink(ListSink())")
    worker = project.start("--http", "0", "--token", TOKEN, "--stay-up")
    project.wait_until(lambda: "stays up" in project.log)
    if cured:
        (project.folder / "cured").touch()
    url, headers = re.search(r"the dashboard is at (\S+)", project.log)[1], {"Authorization": f"Bearer {TOKEN}"}
    httpx.post(f"{url}api/jobs/test/start", headers=headers, trust_env=False, timeout=60)
    if not cured:
        project.wait_until(lambda: project.log.count("stays up") == 2)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(60) == code
    assert (project.log.count("test failed after"), project.log.count("test stopped after")) == (2 - cured, cured)


def test_a_start_from_the_page_that_fails_is_logged_though_its_error_holds_a_secret(project):
    project.write("""
        class Refused(Sink):
            async def open(self, context):
                raise OSError("password=" + "hunter2 was refused")
            async def write(self, records): ...
        flow.source(Quiet(1)).sink(Refused())
    """)
    project.start("--http", "0", "--token", TOKEN, "--stay-up")
    project.wait_until(lambda: "stays up" in project.log)
    url, headers = re.search(r"the dashboard is at (\S+)", project.log)[1], {"Authorization": f"Bearer {TOKEN}"}
    assert httpx.post(f"{url}api/jobs/test/start", headers=headers, trust_env=False, timeout=60).status_code == 500
    project.wait_until(lambda: project.log.count("stays up") == 2)
    assert project.log.count("ERROR") == 2 and "password=hunter2" not in project.log


def test_a_port_in_use_is_refused_before_the_job_starts(project):
    project.write(JOB)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = project.run("run", "job.py", "--state", "state", "--http", str(port))
    assert done.returncode == 1 and f"port {port} on 127.0.0.1 is in use" in done.stderr
    assert "Traceback" not in done.stderr and not (project.folder / "state").exists()


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--http", "0", "--http-host", "0.0.0.0"], "needs FLOWLET_TOKEN or --token"),
        (["--http", "0", "--http-host", ""], "needs FLOWLET_TOKEN or --token"),
        (["--http", "0", "--token", ""], "printable ASCII"),
        (["--http", "0", "--state", "s", "--http-savepoints", "d"], "--http-savepoints needs FLOWLET_TOKEN"),
        (["--http", "0", "--tls-key", __file__], "--tls-key needs --tls-cert"),
        (["--http", "0", "--tls-cert", __file__], "must be a PEM certificate"),
        (["--token", TOKEN], "--token needs --http"),
        (["--stay-up"], "--stay-up needs --http"),
    ],
)
def test_wrong_flags_are_refused_before_the_flow_is_looked_for(flags, problem):
    result = CliRunner().invoke(main, ["run", "missing.py", *flags], env={"FLOWLET_TOKEN": None})
    assert result.exit_code == 2 and problem in result.output


def test_without_the_flag_none_of_it_is_imported_and_the_log_is_still_masked(project, monkeypatch):
    monkeypatch.setenv("FLOWLET_TOKEN", TOKEN)
    project.write("""
        import sys
        class Careless(Sink):
            def describe(self):
                return {"password": "hunter2"}
            async def write(self, records):
                print([name for name in sys.modules if name.startswith(("flowlet.web", "starlette", "uvicorn"))])
                raise OSError("hunter2 was refused")
        flow.source(IterableSource([1])).sink(Careless())
    """)
    done = project.run("run", "job.py")
    assert (done.returncode, done.stdout) == (1, "[]\n")
    assert "hunter2" not in done.stderr and done.stderr.count("ERROR") == 1 and "*** was refused" in done.stderr
