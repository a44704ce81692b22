"""Reading topics again from a time."""

import time

import pytest

from flowlet import Checkpoints, Flow, Job, StepError
from flowlet.connectors.memory import ListSink
from flowlet.core.times import to_datetime
from tests.checkpoints.parts import stored
from tests.helpers import until
from tests.kafka.flows import finish
from tests.pulsar.flows import ON_ONE_BROKER, source_of

pytestmark = ON_ONE_BROKER


async def test_it_seeks_by_time_and_refuses_if_history_may_be_gone(server, tmp_path):
    topic, quiet, empty = server.topic(), server.topic(), server.topic()

    async def moment():
        """Later than all that is published, and not after any that will be."""
        now_ms = int(time.time() * 1000)
        await until(lambda: time.time() * 1000 > now_ms + 2)
        return to_datetime(now_ms + 1)

    async def read(to=None, **options):
        flow, sink = Flow("reading"), ListSink()
        flow.source(source_of(server, [topic, quiet, empty], bounded=True, **options)).sink(sink)
        await finish(Job(flow, checkpoints=Checkpoints(tmp_path), rewind_to=to))
        return sorted(sink.items)

    too_early = await moment()
    await server.send(quiet, [-1])
    await server.send(topic, range(6), batch=3)
    after_a_batch = await moment()
    await server.send(topic, range(6, 9))
    after_a_message = await moment()
    await server.send(topic, range(9, 12), batch=3)
    server.manage("PUT", topic, "unload")
    after_a_ledger = await moment()
    await server.send(topic, range(12, 15))

    assert await read() == list(range(-1, 15))
    assert await read(after_a_batch, start="latest") == list(range(6, 15))
    assert await read(after_a_batch) == []
    assert await read(after_a_ledger) == list(range(12, 15))
    assert await read(after_a_message) == list(range(9, 15))
    before = stored(tmp_path)
    with pytest.raises(StepError, match=r"may no longer have all messages since .* the oldest that the broker has"):
        await read(too_early)
    assert stored(tmp_path) == before
    assert await read(too_early, on_data_loss="skip") == list(range(-1, 15))
