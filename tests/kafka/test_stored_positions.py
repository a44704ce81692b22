"""Positions as format 1 has them, and as they are stored now."""

from contextlib import aclosing

import pytest

from flowlet import ConnectorError
from flowlet.connectors.kafka import KafkaSource
from tests.files.parts import Context
from tests.kafka.flows import ON_ONE_BROKER

pytestmark = ON_ONE_BROKER


class Recording(Context):
    checkpointing = True

    def request_checkpoint(self):
        pass


async def resume(kafka, topic, positions):
    """What a bounded read gives from these positions, and the positions after it."""
    source, context, records = KafkaSource(kafka.address, topic, bounded=True), Recording(positions), []
    try:
        await source.open(context)
        async with aclosing(source.read(context)) as chunks:
            async for chunk in chunks:
                records += chunk.records
                if chunk.position is not None:
                    context.set_position(chunk.split, chunk.position)
    finally:
        await source.close()
    return sorted(records), context.positions


@pytest.mark.parametrize("stop", [None, 8])
async def test_bare_offsets_and_origins_without_an_epoch_resume_and_gain_one(kafka, stop):
    topic = await kafka.topic(2)
    moved, unmoved, end = f"{topic}-0", f"{topic}-1", stop or 10
    for partition in (0, 1):
        await kafka.write(topic, range(100 * partition, 100 * partition + 10), partition)
    topic_id = (await resume(kafka, topic, {}))[1][moved][3]
    old = {"origins": {moved: (0, stop, topic_id), unmoved: (7, stop, topic_id)}, moved: 5}

    records, positions = await resume(kafka, topic, old)
    assert records == [*range(5, end), *range(107, 100 + end)]
    last = (end, 0, end, topic_id, 0)
    assert positions == {moved: last, unmoved: last, "topics": {topic: (0, False, 2)}, "start": "earliest"}
    assert {type(each) for each in (positions[moved], positions["topics"][topic])} == {tuple}
    assert await resume(kafka, topic, positions) == ([], positions)


@pytest.mark.parametrize(
    ("position", "loss"),
    [
        ((20, None, None, 0, -1), "cut back to offset 10, though this job is at 20"),
        ((5, 0, 20, 0, -1), "cut back to offset 10, though this read ends at 20"),
        ((5, 3, None, 0, -1), "is at leader epoch 0, though this job has read at 3"),
    ],
)
async def test_a_position_from_a_later_state_of_the_cluster_is_a_loss(kafka, position, loss):
    topic = await kafka.topic()
    await kafka.write(topic, range(10))
    with pytest.raises(ConnectorError, match=loss):
        await resume(kafka, topic, {f"{topic}-0": position})
