"""StatsD and Graphite over loopback sockets, the log, and the worker's options."""

import asyncio
import json
import logging
import re
import socket
import subprocess
import sys
from urllib.parse import unquote

import click
import pytest

from flowlet import Job
from flowlet.cli.reporters import make_reporter
from flowlet.core.log import Log
from flowlet.metrics import Graphite, Logging, StatsD
from tests.helpers import until

from .parts import AWKWARD, endless, numbers

TEXT = r"[\w./%-]+"
NUMBER = r"-?\d+(?:\.\d+)?"


@pytest.fixture
def agent():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        yield listener


def datagrams_at(agent):
    found = []
    while True:
        try:
            found.append(agent.recv(65_536))
        except BlockingIOError:
            return found


def statsd_lines(datagrams):
    for line in b"\n".join(datagrams).decode("ascii").split("\n"):
        name, value, kind, tags = re.fullmatch(rf"([\w.]+):({NUMBER})\|([cg])\|#((?:{TEXT}:{TEXT},?)+)", line).groups()
        yield name, dict(map(unquote, tag.split(":")) for tag in tags.split(",")), kind, float(value)


def graphite_lines(text):
    for line in text.splitlines():
        name, tags, value, time = re.fullmatch(rf"([\w.]+)((?:;{TEXT}={TEXT})+) ({NUMBER}) (\d+)", line).groups()
        yield name, dict(map(unquote, tag.split("=")) for tag in tags[1:].split(";")), float(value), int(time)


def awkward_flow():
    flow = numbers(5, name=AWKWARD, step=AWKWARD)
    flow.gauge("level", labels=["name", "empty"]).set(-1e-7, name=AWKWARD, empty="")
    return flow


async def test_statsd_gets_tagged_lines_in_datagrams_that_fit_a_frame(agent):
    await awkward_flow().run(reporters=[StatsD(*agent.getsockname(), prefix="shop.jobs", tags={"env": "a,b"})])
    datagrams = datagrams_at(agent)
    assert len(datagrams) > 1 and max(map(len, datagrams)) <= 1432
    lines, job = list(statsd_lines(datagrams)), {"env": "a,b", "job_name": AWKWARD}
    assert ("shop.jobs.records_in", job | {"step": AWKWARD, "subtask": "0"}, "c", 5) in lines
    assert ("shop.jobs.status", job | {"status": "finished"}, "g", 1) in lines
    assert lines[-2:] == [("shop.jobs.user_level", job | {"name": AWKWARD}, "g", value) for value in (0, -1e-7)]


async def test_statsd_counters_add_up_to_the_total(agent):
    (flow, source), datagrams = endless(), []

    def written():
        datagrams.extend(datagrams_at(agent))
        lines = statsd_lines(datagrams) if datagrams else ()
        return sum(value for name, tags, _, value in lines if name == "flowlet.records_out" and tags["step"] == "out")

    async with Job(flow, reporters=[StatsD(*agent.getsockname(), every=0.02)]):
        source.add(1, 2, 3)
        await until(lambda: written() == 3)
        source.add(4)
    assert written() == 4


async def test_graphite_gets_tagged_series_once_it_is_up(caplog):
    reports = []

    async def receive(reader, writer):
        reports.append((await reader.read()).decode("ascii"))
        writer.close()

    flow, source = endless(AWKWARD)
    flow.gauge("level", labels=["name", "empty"]).set(-1e-7, name=AWKWARD, empty="")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        async with Job(flow, reporters=[Graphite(*listener.getsockname(), every=0.01)]) as job:
            source.add(1, 2, 3)
            await until(lambda: "Graphite failed" in caplog.text and job.metrics().steps["out"].records_out == 3)
            server = await asyncio.start_server(receive, sock=listener)
            await until(lambda: reports)
        async with server:
            await until(lambda: re.search("status=stopped 1 ", reports[-1]))
    lines = list(graphite_lines(reports[-1]))
    time = lines[0][-1]
    assert 0 <= job.metrics().time_ms // 1000 - time < 60
    assert ("flowlet.records_out", {"job_name": AWKWARD, "step": "out", "subtask": "0"}, 3, time) in lines
    assert ("flowlet.user_level", {"job_name": AWKWARD, "_name": AWKWARD}, -1e-7, time) in lines


async def test_the_log_gets_one_line_for_each_subject(caplog):
    caplog.set_level(logging.INFO, "flowlet.metrics")
    await awkward_flow().run(reporters=[Logging()])
    assert all(record.job == AWKWARD and record.message.isprintable() for record in caplog.records)
    (record,) = (each for each in caplog.records if each.step == AWKWARD and "records_in" in each.metrics)
    assert record.message.startswith(f'job_name={json.dumps(AWKWARD)} step={json.dumps(AWKWARD)} subtask="0" ')
    assert " records_in=5 " in record.message and record.metrics["records_in"] == 5
    assert "status.finished=1" in caplog.text


def test_a_log_record_carries_job_and_step_and_a_name_starts_no_line(caplog):
    Log("job").for_step(AWKWARD).warning("%d%%", 5)
    (record,) = caplog.records
    assert (record.job, record.step) == ("job", AWKWARD)
    assert record.message.isprintable() and record.message.endswith(": 5%")


def test_the_worker_logs_only_json_and_uses_its_reporters(tmp_path, agent):
    (tmp_path / "job.py").write_text(f"""
from flowlet import Flow
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.metrics import Reporter

class Printing(Reporter):
    def report(self, report):
        print(report.metrics.status)

def check(record):
    raise ValueError({AWKWARD!r})

printing, flow = Printing(), Flow("worker")
flow.source(IterableSource([1])).map(check, name={AWKWARD!r}).sink(ListSink())
""")
    statsd = f"statsd://127.0.0.1:{agent.getsockname()[1]}/shop?env=test"
    options = ["--log-format", "json", "--report", "log", "--report", statsd, "--report", "job:printing"]
    command = [sys.executable, "-m", "flowlet", "run", "job.py", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "failed")
    assert all(line["job"] == "worker" and line["time"].endswith("+00:00") for line in lines)
    (failure,) = (line for line in lines if line["level"] == "error")
    assert failure["step"] == AWKWARD and AWKWARD in failure["message"] and "in check" in failure["traceback"]
    assert any(line.get("metrics", {}).get("records_failed") for line in lines)
    tags = {"env": "test", "job_name": "worker", "status": "failed"}
    assert ("shop.status", tags, "g", 1) in statsd_lines(datagrams_at(agent))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("statsd", "write log, statsd://"),
        ("influx://127.0.0.1", "write log, statsd://"),
        ("statsd://", "host must be"),
        ("graphite://127.0.0.1:port", "Port"),
        ("json:missing", "no attribute"),
        ("json:loads", "not a Reporter"),
    ],
)
def test_a_reporter_that_the_worker_cannot_make_is_a_usage_error(target, message):
    with pytest.raises(click.UsageError, match=message):
        make_reporter(target, 10)
