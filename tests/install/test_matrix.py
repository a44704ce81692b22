"""The wheel and a git URL, with no extra and with each one alone, run a job that uses it."""

import re
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version

import httpx
import obstore
import polars as pl
import pytest
from obstore.store import from_url

from tests.cluster.ray_cluster import RayCluster, need_ray
from tests.environments import ROOT, read_project, user_extras
from tests.helpers import read_json_lines, until
from tests.java import missing_java, skip_unless_ci
from tests.kafka.registry import Registry, record
from tests.pulsar.broker import Broker
from tests.pulsar_client import need_pulsar_client
from tests.remote.conftest import minio, s3  # noqa: F401
from tests.sketch_library import needs_datasketches

from . import totals
from .venvs import ON_ONE_WHEEL, requirement

pytestmark = [pytest.mark.soak, ON_ONE_WHEEL]


@pytest.fixture(scope="module")
def pulsar(tmp_path_factory):
    need_pulsar_client()
    from flowlet.connectors.pulsar.link import Link
    from flowlet.connectors.pulsar.options import Config
    from tests.pulsar.outsider import Outsider

    # A process's first client gets its log, which the Pulsar tests need to be the connector's. It never connects.
    Link(Config("pulsar://127.0.0.1:1", None, None)).client.shutdown()
    if missing := missing_java("Pulsar"):
        skip_unless_ci(missing)
    with Broker(tmp_path_factory.mktemp("pulsar")) as broker, closing(Outsider(broker.url, broker.admin_url)) as server:
        yield server


def test_every_extra_has_a_job_here():
    assert [extra for extra in user_extras(read_project()) if f"test_{extra}" not in globals()] == []


@needs_datasketches
def test_with_all_extras_every_module_can_be_imported(install, wheel):
    project = install(requirement(wheel.as_uri(), *user_extras(read_project())))
    assert project.python(project.add("imports.py")) == "{}\n"


def test_no_extra(install, origin):
    project = install(requirement(origin))
    totals.run(project, "--state=state", "--workers=2")
    assert "is sound" in project.flowlet("state", "verify", "state").stdout


async def test_web(install, origin):
    project = install(requirement(origin, "web"))
    totals.feed(project)
    log, out = project.folder / "log", project.folder / "out.jsonl"
    command = [project.venv.flowlet, "run", project.add("totals.py"), "--set=follow=true", "--state=state", "--http=0"]
    with log.open("w") as output, subprocess.Popen(command, stderr=output, **project.options()) as worker:
        try:
            await until(lambda: worker.poll() is not None or (out.exists() and out.read_text().count("\n") == 4), 120)
            assert worker.poll() is None, log.read_text()
            [url] = re.findall(r"the dashboard is at (\S+)", log.read_text())
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                static = ROOT / "flowlet" / "web" / "static"
                assert client.get("").text == (static / "index.html").read_text()
                for path in static.iterdir():
                    assert client.get(f"static/{path.name}").content == path.read_bytes()
                assert [job["name"] for job in client.get("api/jobs").json()["jobs"]] == ["totals"]
                assert client.get("api/process").is_success
                assert 'job_name="totals"' in client.get("metrics").text
            worker.terminate()
            assert worker.wait() == 0, log.read_text()
        finally:
            worker.kill()
    totals.check(project)


def test_frames(install, origin):
    project = install(requirement(origin, "frames"))
    pl.DataFrame({"cents": [50, 200, 300]}).write_parquet(project.folder / "in.parquet")
    project.run("lake.py", "--state=state")
    assert sorted(pl.read_parquet(project.folder / "lake" / "*.parquet").rows()) == [(200, 400), (300, 600)]


def test_remote(install, origin, s3):  # noqa: F811
    project = install(requirement(origin, "remote"))
    obstore.put(from_url(s3), "in.jsonl", totals.feed(project).read_bytes())
    project.run("totals.py", f"--remote={s3}/job", source=f"{s3}/in.jsonl")
    totals.check(project)
    assert "is sound" in project.flowlet("state", "verify", f"{s3}/job").stdout


def test_ray(install, origin):
    need_ray()
    # RayCluster knows how to keep this version on loopback.
    project = install(requirement(origin, "ray"), f"ray=={version('ray')}")
    with RayCluster(cpus=2, python=project.venv.python) as cluster:
        totals.run(project, "--workers=2", f"--ray={cluster.address}", variables=cluster.environment)
        [raylet] = cluster.processes("raylet")
        command = " ".join(raylet.cmdline())
        assert str(project.venv.python) in command and sys.prefix not in command


def test_prometheus(install, origin):
    project = install(requirement(origin, "prometheus"))
    totals.feed(project)
    project.add("totals.py")
    scraped = project.python(project.add("scraped.py"))
    assert 'flowlet_records_in_total{job_name="totals",step="out",subtask="0"} 4.0' in scraped
    totals.check(project)


async def test_postgres(install, origin, postgres):
    project = install(requirement(origin, "postgres"))
    await postgres.run("CREATE TABLE t (n integer)")
    project.run("to_postgres.py", "--state=state", dsn=postgres.address)
    assert await postgres.rows() == [(1,), (2,)]


async def test_avro(install, origin, kafka):
    project = install(requirement(origin, "avro"))
    topics = {"source": await kafka.topic(), "target": await kafka.topic()}
    with Registry() as registry:
        header = registry.add("numbers", record("Number", n="long"))
        # Avro writes a small number as one byte of twice its value.
        await kafka.write(topics["source"], [header + bytes([2 * n]) for n in (1, 2, 3)])
        project.run("doubled_avro.py", "--state=state", brokers=kafka.address, registry=registry.url, **topics)
    written = [message.value() for message in await kafka.messages(topics["target"])]
    assert written == [header + bytes([2 * n]) for n in (2, 4, 6)]


async def test_pulsar(install, origin, pulsar):
    project = install(requirement(origin, "pulsar"))
    namespace = pulsar.namespace(retention_policies={"retentionTimeInMinutes": -1, "retentionSizeInMB": -1})
    topics = {name: pulsar.topic(namespace=namespace) for name in ("source", "target")}
    await pulsar.send(topics["source"], [1, 2, 3])
    project.run("doubled_pulsar.py", "--state=state", url=pulsar.url, admin_url=pulsar.admin_url, **topics)
    assert await pulsar.values(topics["target"]) == [2, 4, 6]


@needs_datasketches
def test_sketches(install, origin):
    project = install(requirement(origin, "sketches"))
    project.run("visitors.py", "--state=state")
    assert read_json_lines(project.folder / "out.jsonl") == [pytest.approx(1000, rel=0.05)]
