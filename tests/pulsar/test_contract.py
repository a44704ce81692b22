"""The checks that every connector passes."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from flowlet.testing import check_sink, check_source
from tests.pulsar.flows import ON_ONE_BROKER, sink_to, source_of

pytestmark = ON_ONE_BROKER


async def test_the_source_and_the_sink_keep_the_contract(server):
    origin, target = server.topic(), server.topic()
    await asyncio.gather(
        check_source(
            partial(source_of, server, origin),
            add=partial(server.send, origin, batch=7),
            guarantee="exactly_once",
            broken=partial(source_of, server, "missing"),
        ),
        check_sink(
            partial(sink_to, server, target),
            read=partial(server.values, target),
            guarantee="exactly_once",
            broken=partial(sink_to, server, "missing"),
        ),
    )


@pytest.mark.soak
async def test_a_bounded_source_of_partitions_keeps_the_contract(server):
    topic = server.topic(3)
    source = partial(source_of, server, topic, bounded=True)
    await check_source(source, add=partial(server.send, topic, batch=7), guarantee="exactly_once", bounded=True)


@pytest.mark.soak
@pytest.mark.parametrize("guarantee", ["exactly_once", "at_least_once"])
async def test_the_sink_keeps_the_contract_with_a_frozen_broker(broker, server, guarantee):
    @asynccontextmanager
    async def stall():
        with broker.frozen():
            yield

    topic = server.topic()
    sink = partial(sink_to, server, topic, guarantee=guarantee)
    await check_sink(sink, read=partial(server.values, topic), guarantee=guarantee, stall=stall)
