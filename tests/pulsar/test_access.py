"""A broker that wants a token, and lets a role do only what it was granted."""

import hmac
from base64 import b64encode, urlsafe_b64encode

import httpx
import orjson
import pulsar
import pytest

from flowlet import StepError
from tests.java import missing_java, skip_unless_ci
from tests.pulsar.broker import Broker
from tests.pulsar.flows import ON_ONE_BROKER, read_all, sink_to, write_all
from tests.pulsar.outsider import TIMEOUT

pytestmark = [ON_ONE_BROKER, pytest.mark.soak]

SECRET = b"for-tests" * 4


def token_of(role, secret=SECRET):
    def encode(data):
        return urlsafe_b64encode(data).rstrip(b"=")

    claims = b".".join(encode(orjson.dumps(part)) for part in ({"alg": "HS256"}, {"sub": role}))
    return (claims + b"." + encode(hmac.digest(secret, claims, "sha256"))).decode()


def login(token):
    return {"authentication": pulsar.AuthenticationToken(token), "admin_headers": {"Authorization": f"Bearer {token}"}}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    if missing := missing_java("Pulsar"):
        skip_unless_ci(missing)
    settings = {
        "authenticationEnabled": "true",
        "authorizationEnabled": "true",
        "authenticationProviders": "org.apache.pulsar.broker.authentication.AuthenticationProviderToken",
        "tokenSecretKey": f"data:;base64,{b64encode(SECRET).decode()}",
        "superUserRoles": "admin",
        "brokerClientAuthenticationPlugin": "org.apache.pulsar.client.impl.auth.AuthenticationToken",
        "brokerClientAuthenticationParameters": f"token:{token_of('admin')}",
    }
    with Broker(tmp_path_factory.mktemp("pulsar"), **settings) as broker:
        request = {"headers": login(token_of("admin"))["admin_headers"], "timeout": TIMEOUT}
        httpx.put(f"{broker.admin_url}/admin/v2/persistent/public/default/orders", **request).raise_for_status()
        grant = f"{broker.admin_url}/admin/v2/namespaces/public/default/permissions/job"
        httpx.post(grant, json=["produce", "consume"], **request).raise_for_status()
        yield broker


async def test_produce_and_consume_are_all_the_permissions_needed(guarded, tmp_path):
    config = login(token_of("job"))
    await write_all(sink_to(guarded, "orders", config=config), tmp_path, [1, 2])
    assert await read_all(guarded, "orders", admin_url=guarded.admin_url, config=config) == [1, 2]


async def test_refused_credentials_fail_the_start_by_name(guarded, tmp_path):
    with pytest.raises(StepError, match="authentication in config"):
        await read_all(guarded, "orders", config=login(token_of("job", b"mistyped" * 4)))
    with pytest.raises(StepError, match="grant this role the permission"):
        await read_all(guarded, "orders", config=login(token_of("newcomer")))
    with pytest.raises(StepError, match=r"HTTP 401.*check admin_headers"):
        await write_all(sink_to(guarded, "orders"), tmp_path, [1])
