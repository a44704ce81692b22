"""State and sequence ids that do not fit each other."""

import re
import shutil

import pytest

from flowlet import Checkpoints, Flow, Job, StepError
from flowlet.connectors.pulsar import PulsarSink
from flowlet.connectors.pulsar.lane import Lane
from tests.helpers import Scripted, until
from tests.pulsar.flows import ON_ONE_BROKER, sink_to

pytestmark = ON_ONE_BROKER


class Appending(Scripted):
    """Has only this run's records, wherever the run before it got to."""

    async def open(self, context):
        await super().open(context)
        context.forget_split("")


async def publish(server, topic, state, records, **options):
    """The stop publishes stored output, and then the records as one transaction."""
    flow, source = Flow("writing"), Appending()
    flow.source(source).sink(sink_to(server, topic, **options), name="out")
    source.add(*records)
    async with Job(flow, checkpoints=Checkpoints(state, interval=3600)) as job:
        await until(lambda: job.status == "failed" or source.context.positions)


async def refusal(match, *scene, **options):
    """Returns the `take_over` that the error names."""
    with pytest.raises(StepError, match=match) as refused:
        await publish(*scene, **options)
    return re.search(r"take_over='(\w+)'", str(refused.value))[1]


async def fail_to_publish(monkeypatch, owner, method, calls, *scene, **options):
    """Leaves the records in the state, unconfirmed."""
    original, left = getattr(owner, method), iter(range(calls))

    async def failing(*arguments):
        if next(left, None) is None:
            raise OSError("planned")
        return await original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StepError, match="planned"):
        patch.setattr(owner, method, failing)
        await publish(*scene, **options)


async def test_half_a_transaction_is_completed_though_batches_and_partitions_have_changed(
    server, tmp_path, monkeypatch
):
    topic = server.topic(1)
    scene = server, topic, tmp_path
    await fail_to_publish(monkeypatch, Lane, "settle", 3, *scene, range(20), config={"batching_max_messages": 3})
    assert await server.values(topic) == list(range(9))
    server.manage("POST", topic, "partitions", 2)
    await publish(*scene, [20], config={"batching_max_messages": 7})
    assert await server.values(topic) == list(range(21))


async def test_a_wiped_state_is_refused_until_it_takes_over_which_shuts_out_the_first(server, tmp_path):
    topic, first, second = server.topic(), tmp_path / "first", tmp_path / "second"
    await publish(server, topic, first, [1])
    named = await refusal("was the state wiped", server, topic, second, [2])
    await publish(server, topic, second, [2], take_over=named)
    await publish(server, topic, second, [3], take_over=named)
    await refusal("does not fit", server, topic, first, [4], take_over=named)
    assert await server.values(topic) == [1, 2, 3]


async def test_an_older_state_never_takes_the_newer_ones_batches_for_its_own(server, tmp_path):
    topic, state, older = server.topic(), tmp_path / "state", tmp_path / "older"
    await publish(server, topic, state, [1])
    shutil.copytree(state, older)
    await publish(server, topic, state, [2])
    named = await refusal("older copy", server, topic, older, [3])
    assert await refusal("older copy", server, topic, older, [4]) == named
    assert await server.values(topic) == [1, 2]
    await publish(server, topic, older, [4, 5, 6], take_over=named)
    assert (values := await server.values(topic))[:3] == [1, 2, 3]
    assert values[-3:] == [4, 5, 6]


async def test_forgotten_ids_matter_only_to_stored_output(server, tmp_path, monkeypatch):
    topic = server.topic()

    def forget():
        server.manage("DELETE", topic)
        server.manage("PUT", topic)

    await publish(server, topic, tmp_path, [1])
    forget()
    await publish(server, topic, tmp_path, [2])
    assert await server.values(topic) == [2]
    await fail_to_publish(monkeypatch, PulsarSink, "commit", 0, server, topic, tmp_path, [3])
    forget()
    named = await refusal("cannot tell whether", server, topic, tmp_path, ["never"])
    await publish(server, topic, tmp_path, [4], take_over=named)
    assert (await server.values(topic))[0] == 3
