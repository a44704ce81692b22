"""Messages that the broker takes from the job's subscription, and entries that it keeps from every consumer."""

from contextlib import asynccontextmanager, closing

import pytest

from flowlet import Flow, Job, StepError
from tests.helpers import Gated, crash, until
from tests.java import missing_java, skip_unless_ci
from tests.kafka.flows import finish, reading
from tests.pulsar.broker import Broker
from tests.pulsar.flows import ON_ONE_BROKER, WATCHFUL, Observed, read_all, read_until, source_of, warnings_in
from tests.pulsar.outsider import Outsider
from tests.pulsar.wire import WireProducer

pytestmark = ON_ONE_BROKER

SHORT_QUEUE = {"receiver_queue_size": 4, **WATCHFUL}


@asynccontextmanager
async def held_up(server, topic, count, config=(), **options):
    """A job that is stuck at the first of `count` numbers until the block ends. It then runs until it has the last."""
    flow, sink = Flow("reading"), Gated()
    flow.source(source_of(server, topic, config=SHORT_QUEUE | dict(config), **options)).sink(sink)
    async with Job(flow, batch_size=1, capacity=1) as job:
        await server.send(topic, range(count))
        await until(lambda: sink.calls)
        yield sink.items
        sink.gate.set()
        await until(lambda: sink.items[-1:] == ["end"] or job.status == "failed")


async def test_a_running_job_reads_expired_messages_that_the_broker_still_has(server):
    topic = server.topic()
    async with held_up(server, topic, 30) as items:
        server.expire(topic)
        await server.send(topic, ["end"])
    assert items == [*range(30), "end"]


@pytest.mark.parametrize("limit", ["max_consumers_per_topic", "max_subscriptions_per_topic"])
async def test_a_topic_without_room_for_a_reader_is_read_and_its_losses_show(server, tmp_path, limit):
    namespace = server.namespace(deduplicationEnabled=False, **{limit: 1})
    topic = server.topic(namespace=namespace)
    await read_until(server, topic, tmp_path, None)
    await server.send(topic, range(120))
    assert await read_all(server, topic, tmp_path) == list(range(120))
    with pytest.raises(StepError, match="no longer has the message"):
        await lose_two_ledgers(server, server.topic(namespace=namespace))


async def test_expired_messages_are_read_although_none_follows_them(server):
    topic = server.topic()
    async with held_up(server, topic, 30, {"operation_timeout_seconds": 1}) as items:
        await server.send(topic, ["end"])
        server.expire(topic)
    assert items == [*range(30), "end"]


async def lose_two_ledgers(server, topic, **options):
    async with held_up(server, topic, 120, **options) as items:
        server.expire(topic)
        await until(lambda: server.ledgers(topic) == 1)
        await server.send(topic, ["end"])
    return items


async def test_messages_that_are_deleted_under_a_running_job_are_an_error_unless_skipped(server, caplog):
    topic = server.topic(namespace="public/trimmed")
    with pytest.raises(StepError, match=f"{topic} no longer has the message.*on_data_loss"):
        await lose_two_ledgers(server, topic)
    items = await lose_two_ledgers(server, server.topic(namespace="public/trimmed"), on_data_loss="skip")
    assert items == [*range(len(items) - 21), *range(100, 120), "end"]
    assert sum("no longer has the message" in warning for warning in warnings_in(caplog)) == 1


async def test_the_expiry_of_what_a_running_job_has_read_is_no_loss(server, caplog):
    topic = server.topic(namespace="public/trimmed")
    source = source_of(server, topic, config=WATCHFUL)
    job, items = reading(source)
    async with job:
        await server.send(topic, range(50))
        looks = source._assignment.partitions[topic]._second_look
        await until(lambda: looks.caught_up_at and looks.caught_up_at[1] == 49)
        server.expire(topic)
        await until(lambda: server.ledgers(topic) and looks.caught_up_at[0] not in server.ledger_ids(topic))
        await server.send(topic, [50])
        await until(lambda: len(items) == 51 or job.status == "failed")
    assert (items, warnings_in(caplog)) == (list(range(51)), [])


async def test_a_loss_shows_in_a_partition_from_which_the_job_has_read_nothing(server):
    busy, unread = server.topic(), server.topic(namespace="public/trimmed")
    flow, sink, source = Flow("reading"), Gated(), Observed(server, [busy, unread], config=SHORT_QUEUE)
    await server.send(busy, range(10))
    flow.source(source).sink(sink)
    async with Job(flow, batch_size=1, capacity=1) as job:
        await until(lambda: sink.calls)
        while_empty = source.positions[unread]
        await server.send(unread, range(60))
        await until(lambda: source.positions[unread] != while_empty)
        await crash(job)
    stored = {unread: source.positions[unread]}
    job, items = reading(Observed(server, unread, stored, bounded=True))
    await finish(job)
    assert items == list(range(60))
    server.expire(unread)
    await until(lambda: server.ledgers(unread) == 1)
    with pytest.raises(StepError, match=f"{unread} no longer has"):
        await finish(reading(Observed(server, unread, stored, bounded=True))[0])


@pytest.mark.soak
async def test_a_throttled_reader_does_not_cost_the_job_its_consumer(server):
    rate = {"dispatchThrottlingRateInMsg": 20, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 4}
    topic = server.topic(namespace=server.namespace(topicDispatchRate={"standalone": rate}))
    source = source_of(server, topic, config={"operation_timeout_seconds": 60})
    job, items = reading(source)
    async with job:
        partition = source._assignment.partitions[topic]
        consumer = partition.consumer
        await server.send(topic, range(60))
        await until(lambda: len(items) == 60, 90)
        assert partition.consumer is consumer


async def test_markers_between_messages_are_no_loss(server, caplog):
    topic, values = server.topic(), [b"%d" % number for number in range(60)]
    producer = WireProducer(server, topic)
    producer.marked(values[:-1])
    producer.message(values[-1])
    assert await read_all(server, topic, decode=bytes) == values
    assert not warnings_in(caplog)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A broker with transactions, which enforces quotas every second and TTLs every minute."""
    if missing := missing_java("Pulsar"):
        skip_unless_ci(missing)
    settings = {
        "transactionCoordinatorEnabled": "true",
        "backlogQuotaCheckIntervalInSeconds": 1,
        "messageExpiryCheckIntervalInMinutes": 1,
    }
    with (
        Broker(tmp_path_factory.mktemp("pulsar"), **settings) as broker,
        closing(Outsider(broker.url, broker.admin_url)) as outsider,
    ):
        yield outsider


@pytest.mark.soak
@pytest.mark.parametrize(
    "policy",
    [
        {"message_ttl_in_seconds": 1},
        {"backlog_quota_map": {"destination_storage": {"limitSize": 500, "policy": "consumer_backlog_eviction"}}},
    ],
    ids=["ttl", "quota"],
)
async def test_a_real_policy_takes_nothing_in_silence(strict, policy):
    topic = strict.topic(namespace=strict.namespace(deduplicationEnabled=False, **policy))
    with pytest.raises(StepError, match=f"{topic} no longer has the message"):
        async with held_up(strict, topic, 120):
            await until(lambda: strict.ledgers(topic) == 1, 150)
            await strict.send(topic, ["end"])


@pytest.mark.soak
async def test_only_committed_transactions_are_read_and_the_others_are_no_loss(strict, tmp_path, caplog):
    topic = strict.topic(namespace="public/default")
    await read_until(strict, topic, tmp_path, None)
    producer = WireProducer(strict, topic)
    producer.message(b"first")
    for number in range(20):
        producer.transaction([b"%d" % number] * 3, commit=number % 2 == 0)
    committed = [b"%d" % number for number in range(0, 20, 2) for _ in range(3)]
    assert await read_all(strict, topic, tmp_path, decode=bytes) == [b"first", *committed]
    assert not warnings_in(caplog)
