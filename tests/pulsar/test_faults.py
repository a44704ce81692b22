"""Wrong addresses, missing topics, rivals and outages."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from flowlet import Checkpoints, Flow, Job, StepError
from flowlet.connectors.pulsar import PulsarSink, PulsarSource, link
from tests.helpers import until
from tests.java import HOST, free_ports
from tests.kafka.flows import published, reading
from tests.pulsar.flows import ON_ONE_BROKER, read_all, sink_to, source_of, write_all, writing
from tests.pulsar.outsider import TIMEOUT

pytestmark = ON_ONE_BROKER

COPY = """
import asyncio, sys, time, psutil
from flowlet import Checkpoints, Flow
from flowlet.connectors.pulsar import PulsarSink, PulsarSource

url, admin_url, origin, target, state = sys.argv[1:]
flow = Flow("copy")
source = PulsarSource(url, origin, subscription="job", bounded=True)
flow.source(source).sink(PulsarSink(url, target, admin_url=admin_url))
before = psutil.Process().num_threads()
asyncio.run(flow.run(checkpoints=Checkpoints(state)))
while psutil.Process().num_threads() > before:
    time.sleep(0.01)
"""


def copying(server, origin, target, state):
    flow, source, sink = Flow("copy"), source_of(server, origin), sink_to(server, target)
    flow.source(source).sink(sink, name="out")
    return Job(flow, checkpoints=Checkpoints(state, interval=0.02)), source, sink


async def test_a_wrong_address_fails_the_start_by_name(server, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_FIRST_ANSWER_SECONDS", 0.2)
    address = f"{HOST}:{free_ports(0)[0]}"
    with pytest.raises(StepError, match=f"pulsar://{address} cannot be reached"):
        await reading(PulsarSource(f"pulsar://{address}", "orders", subscription="job"))[0].__aenter__()
    with pytest.raises(StepError, match=f"admin_url http://{address} gave no answer"):
        await write_all(PulsarSink(server.url, "orders", admin_url=f"http://{address}"), tmp_path, [])


async def test_a_missing_topic_fails_the_start_by_name_and_is_not_created(server, tmp_path):
    with pytest.raises(StepError, match=r"persistent://public/default/missing.*no such topic"):
        await read_all(server, "missing")
    creating = {"allowAutoTopicCreation": True, "topicType": "non-partitioned"}
    namespace = server.namespace(autoTopicCreationOverride=creating)
    with pytest.raises(StepError, match=f"{namespace}/missing.*no such topic"):
        await read_all(server, f"{namespace}/missing", admin_url=server.admin_url)
    with pytest.raises(StepError, match=f"{namespace}/missing.*no such topic"):
        await write_all(sink_to(server, f"{namespace}/missing"), tmp_path, [])
    assert not [topic for topic in server.admin("GET", f"persistent/{namespace}") if "missing" in topic]


async def test_a_second_job_with_the_same_names_does_not_start(server, tmp_path, monkeypatch):
    origin, target = server.topic(), server.topic()
    async with reading(source_of(server, origin))[0], writing(sink_to(server, target), tmp_path / "first")[0]:
        monkeypatch.setattr(link, "_BUSY_SECONDS", 0)
        with pytest.raises(StepError, match="another job or consumer is using this subscription"):
            await read_all(server, origin)
        with pytest.raises(StepError, match=r"'flowlet/writing/out'.*another job is running"):
            await write_all(sink_to(server, target), tmp_path / "second", [])


async def test_a_job_prints_nothing_and_leaves_no_thread(server, tmp_path):
    origin, target = server.topic(), server.topic()
    await server.send(origin, [1])
    command = [sys.executable, "-c", COPY, server.url, server.admin_url, origin, target, tmp_path]
    done = subprocess.run(command, capture_output=True, timeout=TIMEOUT)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert await server.values(target) == [1]


async def test_a_silent_broker_shows_and_does_not_hold_up_a_stop(broker, server, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 0.2)
    topic, threads = server.topic(), psutil.Process().num_threads()
    source, sink = source_of(server, topic), sink_to(server, topic)
    (reader, _), (writer, records) = reading(source), writing(sink, tmp_path)
    async with reader, writer:
        with broker.frozen():
            records.add(1, 2)
            await until(lambda: source.problem and sink.problem)
            assert (reader.status, writer.status) == ("unhealthy", "unhealthy")
            assert source.problem == sink.problem == f"Pulsar at {server.url} does not answer"
            await asyncio.gather(reader.stop(timeout=0.1), writer.stop(timeout=0.1))
            await until(lambda: psutil.Process().num_threads() <= threads)
    async with writing(sink, tmp_path, records)[0] as writer:
        await until(lambda: published(writer) == 2)
    assert await server.values(topic) == [1, 2]


@pytest.mark.soak
@pytest.mark.timeout(600)
async def test_a_job_rides_out_kills_of_the_broker(broker, server, tmp_path):
    origin, target, count = server.topic(2), server.topic(2), 60_000
    job, source, _ = copying(server, origin, target, tmp_path)
    async with job:
        for done in range(0, 3 * count, count):
            sending = asyncio.create_task(server.send(origin, range(done, done + count), batch=100))
            await until(lambda done=done: published(job) > done + count // 2)
            await sending
            broker.kill()
            await until(lambda: source.problem)
            await asyncio.to_thread(broker.start)
            await until(lambda done=done: published(job) == done + count and job.status == "running", 2 * TIMEOUT)
    assert sorted(await server.values(target)) == list(range(3 * count))
