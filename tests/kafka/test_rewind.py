"""Reading topics again from a time."""

import time

import pytest

from flowlet import Checkpoints, Flow, Job, StepError
from flowlet.connectors.kafka import KafkaSource
from flowlet.connectors.memory import ListSink
from flowlet.core.times import to_datetime
from tests.checkpoints.parts import stored
from tests.kafka.flows import ON_ONE_BROKER, finish

pytestmark = ON_ONE_BROKER


async def test_it_seeks_by_time_and_refuses_if_history_is_gone(kafka, tmp_path):
    topic, began_ms = await kafka.topic(partitions=3), round(time.time() * 1000) - 60_000
    for partition, numbers in enumerate([range(0, 20, 2), range(1, 8, 2)]):
        await kafka.write(topic, numbers, partition, timestamp=lambda number: began_ms + number)

    async def read(to=None, preload=False, **options):
        flow, sink = Flow("reading"), ListSink()
        flow.source(KafkaSource(kafka.address, topic, bounded=True, **options), preload=preload).sink(sink)
        await finish(Job(flow, checkpoints=Checkpoints(tmp_path), rewind_to=to and to_datetime(began_ms + to)))
        return sorted(sink.items)

    assert await read(start="latest") == []
    assert await read(5, start="latest") == [5, 6, 7, *range(8, 20, 2)]
    assert await read(5) == []
    assert await read(4, start=to_datetime(began_ms + 15)) == [16, 18]
    await kafka.trim(topic, 5)
    before = stored(tmp_path)
    with pytest.raises(StepError, match=r"may no longer have all messages since .* Rewind to a later time"):
        await read(7)
    assert stored(tmp_path) == before
    assert await read(11) == [12, 14, 16, 18]
    assert await read(7, on_data_loss="skip") == [7, 10, 12, 14, 16, 18]
    assert await read(17, preload=True, start="latest") == [1, 3, 5, 7, 10, 12, 14, 16, 18]
