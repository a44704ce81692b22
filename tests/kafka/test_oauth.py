"""Tokens that expire, and providers that fail."""

import asyncio
import time
from base64 import urlsafe_b64encode

import orjson
import pytest
from aiokafka.abc import AbstractTokenProvider

from flowlet import StepError
from flowlet.connectors.kafka import KafkaSource, cluster
from tests.helpers import until
from tests.kafka.flows import ON_ONE_BROKER, read_all, reading, write_all, writing

pytestmark = ON_ONE_BROKER


class Provider(AbstractTokenProvider):
    def __init__(self, lifetime=3600):
        self.lifetime, self.errors, self.hangs, self.given = lifetime, [], False, []
        self.config = {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "OAUTHBEARER"}
        self.config |= {"sasl_oauth_token_provider": self, "fetch_max_wait_ms": 50}

    async def token(self):
        if self.errors:
            raise self.errors.pop()
        if self.hangs:
            await asyncio.Event().wait()
        parts = [{"alg": "none"}, {"sub": "admin", "exp": time.time() + self.lifetime}]
        self.given.append("".join(f"{urlsafe_b64encode(orjson.dumps(part)).decode().rstrip('=')}." for part in parts))
        return self.given[-1]


async def test_a_start_outlasts_a_provider_that_fails_once(broker, kafka, tmp_path):
    topic, address, provider = await kafka.topic(), broker.address_for("SASL_PLAINTEXT"), Provider()
    provider.errors.append(RuntimeError("status 503"))
    await write_all(address, topic, [1], tmp_path, config=provider.config)
    await kafka.messages(topic)
    provider.errors.append(ConnectionResetError())
    assert await read_all(address, topic, config=provider.config) == [1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"errors": [OSError("no route")] * 99}, "the OAuth token provider failed: OSError: no route"),
        ({"hangs": True}, "the OAuth token provider gave no token in 0.5 s"),
        ({"lifetime": -60}, "refused the OAuth token.*invalid_token"),
    ],
)
async def test_a_start_without_a_good_token_names_the_cause(broker, monkeypatch, fault, cause):
    monkeypatch.setattr(cluster, "START_PATIENCE_SECONDS", 0)
    provider = Provider()
    vars(provider).update(fault)
    config = provider.config | ({"request_timeout_ms": 500} if provider.hangs else {})
    with pytest.raises(StepError, match=cause) as raised:
        await read_all(broker.address_for("SASL_PLAINTEXT"), "orders", config=config)
    assert "addresses" not in str(raised.value)


async def test_running_jobs_ride_out_expired_tokens_and_a_failing_provider(broker, kafka, tmp_path, caplog):
    topic, address, provider = await kafka.topic(), broker.address_for("SASL_PLAINTEXT"), Provider(lifetime=2)
    writer, source = writing(address, topic, tmp_path, config=provider.config)
    reader, items = reading(KafkaSource(address, topic, config=provider.config))

    async def both_report(cause):
        while not all(cause in "".join(job.problems.values()) for job in (reader, writer)):
            assert "failed" not in (reader.status, writer.status)
            source.add(len(source.chunks))
            await asyncio.sleep(0.05)

    async with writer, reader:
        provider.lifetime = -60
        await both_report("refused the OAuth token")
        provider.errors += [RuntimeError("status 503")] * 9999
        await both_report("the OAuth token provider failed: RuntimeError: status 503")
        provider.lifetime, provider.errors = 3600, []
        await until(lambda: len(items) >= len(source.chunks) and reader.status == writer.status == "running")
    assert items == await kafka.values(topic) == list(range(len(source.chunks)))
    assert not any(token in caplog.text for token in provider.given)
