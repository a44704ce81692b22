"""A start that cannot go on from the right state names the cause, and never begins afresh."""

import logging
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from traceback import format_exception

import pytest
from obstore.store import from_url

from flowlet import CheckpointError, Checkpoints, FlowError, Savepoints, StateError, StepError
from flowlet.checkpoint import manifest
from flowlet.core import extras
from flowlet.core.errors import MissingExtra
from flowlet.remote import layout, store
from flowlet.remote.opening import open_bucket
from flowlet.store.base import RemoteFailure
from tests.java import HOST

from .minio import PASSWORD, login
from .parts import Service, eager_bases, flowlet, objects, refusal, segments, served


@pytest.fixture
async def used(tmp_path, folder, monkeypatch):
    """A remote with a base, and segments after it of which one has parts. The directory `a` is up to date."""
    eager_bases(monkeypatch)
    async with Service(tmp_path / "a", folder) as service:
        while segments(folder)[0] < f"log/{4:020}":
            await service.send((0, "small"))
    monkeypatch.setattr(store, "_LEAST_OUTDATED_BYTES", 1 << 40)
    return await served(tmp_path / "a", folder, (1, "large" * 4000), target=service.target)


def needed_objects(root):
    segments = [path for path in sorted(root.glob("log/*")) if path.read_bytes() != layout.CLAIM]
    base = layout.decode_header("", next(layout.frames_in(memoryview(segments[-1].read_bytes())[4:]))).base
    later = [path for path in [*segments, *root.glob("parts/*")] if int(path.name[:20]) > base.number]
    return [root / key for key in base.keys] + later, segments[-1]


async def test_any_object_that_is_missing_or_damaged_is_named(tmp_path, folder, used):
    shutil.copytree(tmp_path / "remote", tmp_path / "sound")
    needed, last = needed_objects(tmp_path / "remote")
    assert {path.parent.name for path in needed} == {"bases", "log", "parts"}
    for path in needed:
        sound = path.read_bytes()
        middle = len(sound) // 2
        flipped = sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :]
        # Nothing but a directory or a sink's marker can tell that the log once went further.
        for damaged in [flipped, sound[:-1], b"", *([] if path == last else [None])]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            message = await refusal(tmp_path / "b", folder)
            assert f"is damaged: its object {path.parent.name}/{path.name}" in message
            assert not (tmp_path / "b" / "state.mdb").exists()
        path.write_bytes(sound)
    assert (await served(tmp_path / "b", folder, target=used.target)).final == used.final


@pytest.mark.parametrize("lost", ["log", "bases", "segments"])
async def test_a_remote_that_has_lost_a_whole_kind_is_no_fresh_one(tmp_path, folder, used, lost):
    for key in segments(folder) if lost == "segments" else [key for key in objects(folder) if key.startswith(lost)]:
        (tmp_path / "remote" / key).unlink()
    assert "is missing" in await refusal(tmp_path / "b", folder)


async def test_a_directory_outlives_a_remote_that_has_lost_its_end(tmp_path, folder, used):
    for key in segments(folder)[-2:]:
        (tmp_path / "remote" / key).unlink()
    assert "has lost its latest objects" in await refusal(tmp_path / "a", folder)
    shutil.rmtree(tmp_path / "remote")
    assert "has none of that state" in await refusal(tmp_path / "a", folder)
    assert (await flowlet("state", "detach", tmp_path / "a")).exit_code == 0
    await served(tmp_path / "a", folder, target=used.target)
    assert (await served(tmp_path / "b", folder, target=used.target)).final == used.final


async def test_refused_starts_do_not_hide_that_a_remote_has_lost_its_end(tmp_path, folder):
    async with Service(tmp_path / "a", folder) as first:
        for key in range(6):
            await first.send((key, "confirmed"))
    for key in segments(folder)[-4:]:
        (tmp_path / "remote" / key).unlink()
    for name in "bcd":
        with pytest.raises(StepError, match="ahead of the job's state"):
            await served(tmp_path / name, folder, target=first.target)
    assert "has lost its latest objects" in await refusal(tmp_path / "a", folder)


async def test_a_directory_is_not_replaced_from_a_copy_of_its_remote(tmp_path, folder):
    first = await served(tmp_path / "a", folder, (1, "one"))
    shutil.copytree(tmp_path / "remote", tmp_path / "remote-copy")
    await served(tmp_path / "b", f"{folder}-copy", (1, "staging"), target=first.target)
    assert "holds other state" in await refusal(tmp_path / "a", f"{folder}-copy")


async def test_a_cache_without_a_checkpoint_still_knows_its_remote(tmp_path, folder):
    async with Service(tmp_path / "a", folder) as first:
        await first.crash()
    assert "has none of that state" in await refusal(tmp_path / "a", f"{folder}-misspelt")


async def test_a_cache_does_not_run_without_its_remote_or_on_another(tmp_path, folder):
    first = await served(tmp_path / "a", folder, (1, "one"))
    assert f"is a cache of {folder}" in await refusal(tmp_path / "a", None)
    assert "has none of that state" in await refusal(tmp_path / "a", f"{folder}-misspelt")
    await served(tmp_path / "b", f"{folder}-other", (2, "two"))
    assert "holds other state" in await refusal(tmp_path / "a", f"{folder}-other")
    await flowlet("state", "detach", tmp_path / "a")
    assert (await served(tmp_path / "a", None, target=first.target)).final == {1: "one"}
    assert "both" in await refusal(tmp_path / "a", folder)
    assert "has no remote" in (await flowlet("state", "detach", tmp_path / "a")).output


async def test_another_flows_prefix_is_refused_and_its_job_goes_on(tmp_path, url):
    async with Service(tmp_path / "a", url, name="orders") as orders:
        assert "belongs to the flow 'orders', and this is 'clicks'" in await refusal(tmp_path / "b", url, name="clicks")
        await orders.send((1, "still the owner"))


async def test_a_first_upload_that_was_cut_short_is_no_fresh_start(tmp_path, folder, monkeypatch):
    first = await served(tmp_path / "a", None, (1, "one"))

    async def lost(self):
        raise RemoteFailure("gone")

    with monkeypatch.context() as patch:
        patch.setattr(store.RemoteStore, "upload", lost)
        await refusal(tmp_path / "a", folder)
    assert "first upload was cut short" in await refusal(tmp_path / "b", folder)
    await served(tmp_path / "a", folder, target=first.target)
    assert (await served(tmp_path / "b", folder, target=first.target)).final == {1: "one"}


@pytest.mark.parametrize("remote", [True, False])
async def test_must_exist_refuses_a_start_from_nothing(tmp_path, folder, remote):
    remote = folder if remote else None
    assert "must_exist forbids" in await refusal(tmp_path / "a", remote, must_exist=True)
    first = await served(tmp_path / "a", remote, (1, "one"))
    assert (await served(tmp_path / "a", remote, target=first.target, must_exist=True)).final == {1: "one"}


async def test_a_damaged_cache_says_how_to_refill_it(tmp_path, folder):
    first = await served(tmp_path / "a", folder, (1, "one"))
    (tmp_path / "a" / "state.mdb").write_bytes(b"")
    assert f"Or empty it, and it is filled from {folder}" in await refusal(tmp_path / "a", folder)
    (tmp_path / "a" / "state.mdb").unlink()
    assert (await served(tmp_path / "a", folder, target=first.target)).final == {1: "one"}


async def test_a_newer_format_is_refused(tmp_path, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 99)
        patch.setattr(manifest, "FORMAT", 99)
        await served(tmp_path / "a", folder)
    assert "has format 99" in await refusal(tmp_path / "b", folder)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "not-the-password", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "not-the-user", "InvalidAccessKeyId"),
        ("AWS_ACCESS_KEY_ID", "not-the-user\n", "ends in a line break"),
        ("AWS_ALLOW_HTTP", "false", "AWS_ALLOW_HTTP=true"),
        ("AWS_ENDPOINT_URL", f"http://ann:not-the-password@{HOST}:1", "Connection refused"),
        ("AWS_REGION", "us-east-1", "NoSuchBucket"),
    ],
)
async def test_a_wrong_bucket_or_login_is_named_without_its_secrets(tmp_path, s3, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    url = "s3://no-such-bucket/job" if cause == "NoSuchBucket" else s3
    with pytest.raises(StateError, match=cause) as caught:
        await served(tmp_path, url)
    text = "".join(format_exception(caught.value, limit=0))
    assert url in text and PASSWORD not in text and "not-the" not in text
    assert not (tmp_path / "state.mdb").exists()


@contextmanager
def odd_store(monkeypatch, answer_put):
    """Speaks just enough of S3, and lists nothing. `answer_put` gives a status and a body for a request's headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, "<ListBucketResult></ListBucketResult>")

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(*answer_put(self.headers))

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        for name, value in login(server.server_port).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield "s3://bucket/job"
        finally:
            server.shutdown()


@pytest.mark.parametrize("answer", [(200, ""), (501, "<Error><Code>NotImplemented</Code></Error>")])
async def test_a_store_without_conditional_writes_is_refused(tmp_path, monkeypatch, answer):
    with odd_store(monkeypatch, lambda headers: answer) as url:
        assert "does not honour conditional writes" in await refusal(tmp_path, url)


async def test_such_a_store_fails_a_savepoint_and_not_the_job(tmp_path, monkeypatch):
    with odd_store(monkeypatch, lambda headers: (200, "")) as url:
        async with Service(tmp_path, None) as service:
            with pytest.raises(CheckpointError, match="does not honour conditional writes"):
                await service.job.savepoint(url)
            await service.send((1, "one"))


async def test_a_client_without_conditional_writes_is_refused(tmp_path, s3):
    assert "does not honour conditional writes" in await refusal(tmp_path, from_url(s3, conditional_put="disabled"))


async def test_a_collision_of_two_writes_does_not_count_as_a_taken_key(monkeypatch):
    answers = iter([(409, "<Error><Code>ConditionalRequestConflict</Code></Error>"), (200, ""), (412, "")])
    with odd_store(monkeypatch, lambda headers: next(answers)) as url:
        bucket = open_bucket(url, writing=True)
        assert [await bucket.create("key", b"data") for _ in range(2)] == [True, False]


@pytest.mark.parametrize("body", ["{}", "<Code>Denied</Code><Message>{}</Message>", "<Code>X</Code><Token>{}</Token>"])
async def test_a_server_that_quotes_the_request_gives_no_token_away(tmp_path, monkeypatch, caplog, body):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-token-of-the-session")
    with (
        odd_store(monkeypatch, lambda headers: (403, body.format(headers["x-amz-security-token"]))) as url,
        caplog.at_level(logging.DEBUG),
        pytest.raises(StateError, match="cannot write to s3://bucket/job") as caught,
    ):
        await served(tmp_path, url)
    assert "of-the-session" not in "".join(format_exception(caught.value, limit=0)) + caplog.text


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("bucket/job", "must begin with s3://"),
        ("https://hunter2@bucket/job", "must begin with s3://"),
        ("s3://ann:hunter2@bucket/job", "no login"),
        ("s3://ann:hun/ter2@bucket/job", "no login"),
        ("az://container/job?sig=hunter2", "no login"),
        ("s3://bucket/savepoint-20200101T000000.000000Z", "give it as from_savepoint"),
        ("s3://", "names no bucket"),
        ("s3://bucket/a/../b", "`..`"),
        ("s3://bucket//job", "is empty"),
        ("file://jobs/orders", "absolute path"),
        (Path("/jobs/orders"), "must be a URL as a str"),
    ],
)
def test_a_bad_url_is_refused_at_once_and_not_quoted(url, cause):
    with pytest.raises(FlowError, match=cause) as caught:
        Checkpoints("state", remote=url)
    assert "ter2" not in str(caught.value)


async def test_other_spellings_of_a_url_lead_to_the_same_job(tmp_path, url):
    first = await served(tmp_path / "a", f"{url}/Größe 1+1", (1, "one"))
    scheme, rest = url.split("://")
    again = await served(tmp_path / "b", f" {scheme.upper()}://{rest}/Gr%C3%B6%C3%9Fe%201+1/\n", target=first.target)
    assert again.final == {1: "one"}


def test_without_the_extra_a_url_says_what_to_install(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    for make in (lambda url: Checkpoints("state", remote=url), lambda url: Savepoints(url, every=1)):
        with pytest.raises(MissingExtra, match=r"flowlet-dataflow\[remote\]"):
            make("s3://bucket/job")
