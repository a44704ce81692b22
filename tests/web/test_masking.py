"""Secrets stay out of the API, the log and the state directory."""

import ast
import gc
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from flowlet import Flow, Job, Sink, StepError
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.sql import PostgresSink
from flowlet.core.masking import mask_settings, mask_text, remember_secrets
from flowlet.web import dashboard
from tests.helpers import until
from tests.web.parts import TOKEN, Sample, client_of

PASSWORD = "hunter2-of-tests"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://app:p@ss/w#d@db:5432/shop?ssl=on", "postgresql://app:***@db:5432/shop?ssl=on"),
        ("redis://:pw@a,redis://u:pw@b", "redis://:***@a,redis://u:***@b"),
        ("amqp://app:it's@mq", "amqp://app:***@mq"),
        ("https://abc@h/x?key=def", "https://***@h/x?key=***"),
        ("host=db password='a b' user=app", "host=db password=*** user=app"),
        ("Server=db;PWD={a;b};UID=app", "Server=db;PWD=***;UID=app"),
        ("https://h/x?access_token=abc&page=2&sig=def", "https://h/x?access_token=***&page=2&sig=***"),
        ("{'sasl_plain_password': 'x y', 'n': 1}", "{'sasl_plain_password': ***, 'n': 1}"),
        ('{"apiKey":"k"}', '{"apiKey":***}'),
        ("password=,abc token=.d, Authorization: Bearer TOKEN1", "password=*** token=*** Authorization: Bearer ***"),
        ("Authorization: Bearer TOKEN-1.b", "Authorization: Bearer ***"),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
    ],
)
def test_what_has_the_shape_of_a_secret_is_masked(text, masked):
    assert mask_text(text) == masked


@pytest.mark.parametrize(
    "text", ["http://h:8080/@me", "unexpected token: 3", "key='a'", "if token == x", "sql://me@db"]
)
def test_other_text_is_left_alone(text):
    assert mask_text(text) == text


def test_no_text_in_flowlets_own_source_has_the_shape_of_a_secret():
    def text_of(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(part.value if isinstance(part, ast.Constant) else "NAME" for part in node.values)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    root, hint = Path(__file__).parents[2], re.compile(r"(key|word|secret|token|cookie) ?=|://.*@|bearer", re.I)
    sources = [path.read_text() for folder in ("flowlet", "connectors") for path in (root / folder).rglob("*.py")]
    texts = [text_of(node) for source in filter(hint.search, sources) for node in ast.walk(ast.parse(source))]
    # Another sentence may follow any of them. Those with [^ are patterns.
    sentences = [f"{text} and more" for text in texts if hint.search(text) and "[^" not in text and " " in text]
    assert sentences and [mask_text(each) for each in sentences] == sentences


async def test_a_password_that_is_a_plain_word_leaves_flowlets_own_words_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("flowlet.core.masking._known", {})
    sample = Sample(tmp_path)
    remember_secrets(sample, {"password": "postgres", "token": "checkpoint", "secret": "dashboard"})
    assert mask_text("postgresql://db refused postgres.") == "postgresql://db refused ***."
    remember_secrets(sample, {"password": "kQzRwXpLmVtB"})
    assert mask_text("appkQzRwXpLmVtBshop") == "app***shop"
    client = client_of(dashboard(sample.job, token=TOKEN), TOKEN)
    async with sample.job:
        job = (await client.get("/api/jobs/sums")).json()
        refusal = (await client_of(dashboard(sample.job)).post("/api/jobs/sums/stop")).json()["error"]
    assert job["actions"] == ["checkpoint", "stop"] and "the dashboard has no" in job["unavailable"]["savepoint"]
    assert refusal == "without a token the dashboard is read-only: give it token=, or FLOWLET_TOKEN"


def test_a_key_that_is_called_flowlet_leaves_paths_and_commands_readable(monkeypatch):
    monkeypatch.setattr("flowlet.core.masking._known", {})
    remember_secrets(monkeypatch, {"AWS_ACCESS_KEY_ID": "flowlet"})
    assert (
        mask_text("run `flowlet state detach` with password=flowlet") == "run `flowlet state detach` with password=***"
    )


def test_settings_are_masked_by_name_at_any_depth_and_objects_show_no_repr():
    @dataclass
    class Login:
        word: str

    settings = {
        "key": "page",
        "config": {"sasl_plain_username": "app", "sasl_plain_password": 1234, "client_secret": None},
        "headers": [("X-Api-Key", "k"), ("Accept", "json")],
        "auth": ("app", "pw"),
        "login": Login("pw"),
    }
    masked = mask_settings(settings)
    assert masked.pop("login").endswith(".Login>")
    assert masked == {
        "key": "page",
        "config": {"sasl_plain_username": "app", "sasl_plain_password": "***", "client_secret": None},
        "headers": [["X-Api-Key", "***"], ["Accept", "json"]],
        "auth": "***",
    }


async def test_the_built_in_connectors_show_their_settings_and_no_password():
    login = {"security_protocol": "SASL_PLAINTEXT", "sasl_plain_username": "app", "sasl_plain_password": "pw-1"}
    flow = Flow("copy")
    orders = flow.source(KafkaSource("127.0.0.1:9092", "orders", config=login))
    orders.sink(KafkaSink("127.0.0.1:9092", "copies", config=login))
    orders.sink(PostgresSink("postgresql://app:pw-2@127.0.0.1/shop", "orders", config={"password": "pw-3"}))
    config = (await client_of(dashboard(Job(flow))).get("/api/jobs/copy/config")).text
    assert "pw-" not in config and config.count("***") == 4 and config.count('"sasl_plain_username":"app"') == 2


class Careless(Sink):
    def describe(self):
        return {"dsn": f"postgresql://app:{PASSWORD}@db/shop", "table": "orders"}

    async def write(self, records):
        self.problem = f"{PASSWORD} was refused"
        raise ConnectionError(f"the server refused {PASSWORD}")


async def test_a_secret_in_a_connectors_error_reaches_neither_the_api_nor_the_log_nor_the_store(tmp_path, caplog):
    sample = Sample(tmp_path, sink=Careless())
    client = client_of(dashboard(sample.job, token=TOKEN), TOKEN)
    with pytest.raises(StepError):
        async with sample.job:
            await sample.job.checkpoint()
            sample.source.add(1)
            await sample.job.wait()
    logging.getLogger("flowlet").error("the token is %s", TOKEN)
    paths = ["/metrics", *(f"/api/jobs/sums{page}" for page in ("", "/config", "/errors", "/timeline", "/steps/out"))]
    answers = "".join([(await client.get(path)).text for path in paths])
    assert "postgresql://app:***@db/shop" in answers
    for text in answers, caplog.text:
        assert "the server refused ***" in text and "Traceback" in text
        assert PASSWORD not in text and TOKEN not in text
    assert not any(PASSWORD.encode() in path.read_bytes() for path in (tmp_path / "state").iterdir())


async def test_a_secret_is_masked_in_a_record_whose_fields_are_cut():
    sample = Sample(on_error="skip")
    async with sample.job:
        sample.source.add({"token": "eyJ" * 100, "body": "x" * 9000})
        await until(lambda: sample.job.metrics().steps["divide"].failed)
    [shown] = (await client_of(dashboard(sample.job)).get("/api/jobs/sums/errors")).json()["dead_letters"]
    assert shown["record"].startswith("{'token': ***, 'body': 'xxx")


async def test_a_describe_that_fails_is_shown_and_harms_nothing():
    sample = Sample()
    sample.sink.describe = lambda: 1 / 0
    config = (await client_of(dashboard(sample.job)).get("/api/jobs/sums/config")).json()
    assert "ZeroDivisionError" in config["steps"][2]["connector"]["error"]


def test_text_is_masked_while_the_collector_frees_the_owners_of_secrets():
    kept, owners = set(), [set() for _ in range(2000)]
    for owner in (kept, *owners):
        remember_secrets(owner, {"password": "hunter22" if owner is kept else "swordfish"})

    def free_one(phase, info):
        del owners[-1:]

    thresholds = gc.get_threshold()
    gc.callbacks.append(free_one)
    gc.set_threshold(1)
    try:
        masked = {mask_text("it is hunter22") for _ in range(100)}
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(free_one)
    assert masked == {"it is ***"}
