"""Addresses, topics, credentials and permissions, right and wrong."""

import asyncio
import socket
import ssl

import pytest

from flowlet import Checkpoints, Flow, StepError
from flowlet.connectors.kafka import KafkaSink, KafkaSource, cluster, connections
from tests.kafka.broker import HOST, PASSWORDS
from tests.kafka.flows import ON_ONE_BROKER, read_all, write_all
from tests.kafka.outsider import unique

pytestmark = ON_ONE_BROKER


@pytest.fixture(params=["source", "sink"])
def start(request):
    if request.param == "source":
        return read_all
    return lambda address, topic, **options: write_all(address, topic, [], **options)


@pytest.fixture
def deaf_port():
    """Bound, so that nobody else has it, and not listening."""
    with socket.socket() as bound:
        bound.bind((HOST, 0))
        yield bound


def login(user, protocol="SASL_PLAINTEXT", **more):
    return {"security_protocol": protocol, "sasl_plain_username": user, "sasl_plain_password": PASSWORDS[user], **more}


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
async def test_a_wrong_address_fails_the_start_by_name(start, deaf_port, monkeypatch, listens):
    address = f"{HOST}:{deaf_port.getsockname()[1]}"
    if listens:
        deaf_port.listen()
        monkeypatch.setattr(connections, "_CONNECT_SECONDS", 0.2)
    with pytest.raises(StepError, match=f"Kafka at {address}.*Check the brokers' addresses"):
        await start(address, "orders")


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
async def test_one_good_address_is_enough_and_waits_for_no_other(kafka, deaf_port, monkeypatch, listens):
    if listens:
        deaf_port.listen()
        monkeypatch.setattr(connections, "_CONNECT_SECONDS", 3600)
    topic, addresses = await kafka.topic(), [f"{HOST}:{deaf_port.getsockname()[1]}", kafka.address]
    config = {"request_timeout_ms": 3_600_000}
    await write_all(addresses, topic, [1], config=config)
    assert await read_all(",".join(addresses), topic, config=config) == [1]


async def test_a_missing_topic_fails_the_start_by_name(kafka, start, monkeypatch):
    monkeypatch.setattr(cluster, "_NEW_TOPIC_SECONDS", 0.1)
    topic = unique("missing")
    with pytest.raises(StepError, match=f"has no topic '{topic}'"):
        await start(kafka.address, topic)


@pytest.mark.parametrize("protocol", ["SASL_PLAINTEXT", "SASL_SSL"])
async def test_sasl_and_tls_go_through_config(broker, kafka, tmp_path, protocol):
    topic, address = await kafka.topic(), broker.address_for(protocol)
    config = login("admin", protocol, ssl_context=ssl.create_default_context(cafile=broker.certificate))
    await write_all(address, topic, [1, 2], tmp_path, config=config)
    await kafka.messages(topic)
    assert await read_all(address, topic, config=config) == [1, 2]


async def test_refused_credentials_fail_the_start_by_name_and_the_password_stays_out(broker, start, caplog):
    with pytest.raises(StepError, match="refused the PLAIN credentials of the user 'admin'") as raised:
        await start(
            broker.address_for("SASL_PLAINTEXT"), "orders", config=login("admin", sasl_plain_password="wrong-1")
        )
    assert "wrong-1" not in f"{raised.value}{caplog.text}"


@pytest.mark.parametrize(
    ("listener", "config", "message"),
    [
        ("SASL_PLAINTEXT", {}, "security_protocol"),
        ("SASL_PLAINTEXT", login("admin", sasl_mechanism="SCRAM-SHA-256"), "refused the SCRAM-SHA-256 credentials"),
        ("SASL_SSL", login("admin"), "security_protocol"),
        ("PLAINTEXT", login("admin"), "security_protocol"),
        ("SASL_SSL", login("admin", "SASL_SSL", ssl_context=ssl.create_default_context()), "certificate verify failed"),
    ],
)
async def test_security_settings_that_do_not_fit_the_listener_fail_the_start(broker, listener, config, message):
    with pytest.raises(StepError, match=message):
        await read_all(broker.address_for(listener), "orders", config=config)


@pytest.mark.usefixtures("patient_commits")
async def test_the_documented_permissions_are_enough_and_each_missing_one_is_named(broker, kafka, tmp_path):
    origin, target, group, markers = await kafka.topic(), await kafka.topic(), unique("group"), unique("markers")
    await kafka.write(origin, [1, 2])
    address, config = broker.address_for("SASL_PLAINTEXT"), login("limited")
    flow = Flow(unique("limited"))
    source = KafkaSource(address, origin, group=group, bounded=True, config=config)
    flow.source(source).sink(KafkaSink(address, target, marker_topic=markers, config=config))

    async def complaint():
        try:
            await flow.run(checkpoints=Checkpoints(tmp_path))
        except StepError as error:
            return str(error)
        return ""

    for kind, name, *operations in [
        ("TOPIC", origin, "READ"),
        ("GROUP", group, "READ"),
        ("TOPIC", target, "WRITE", "DESCRIBE_CONFIGS"),
        ("TOPIC", markers, "READ", "WRITE", "CREATE", "DESCRIBE_CONFIGS"),
        ("TRANSACTIONAL_ID", f"flowlet/{flow.name}", "WRITE"),
    ]:
        message = await complaint()
        assert name in message and "does not allow" in message
        await kafka.allow("limited", kind, name, *operations)
        while "does not allow" in (message := await complaint()) and name in message:  # ACLs take a moment.
            await asyncio.sleep(0.05)
    assert message == ""
    assert await kafka.values(target) == [1, 2]
    assert await kafka.committed(group, origin) == [2]
