"""A job goes on from its remote, whatever has become of its directory."""

import asyncio
import gzip
import logging
import os
import shutil
from contextlib import asynccontextmanager

import pytest
from obstore.store import LocalStore, MemoryStore, from_url

from flowlet import Checkpoints, FencedError, FlowletError, Restart
from flowlet.checkpoint.manifest import read_manifest
from flowlet.connectors.app import InboxClosed, InboxUnconfirmed
from flowlet.remote import download, log, start, store
from flowlet.remote.folder import Folder
from flowlet.remote.layout import CLAIM
from flowlet.store.base import RemoteFailure
from flowlet.store.draft import Draft
from flowlet.store.image import open_image
from flowlet.store.lmdb_file import check_pages, sealed
from tests.helpers import until
from tests.operations import format_1

from .parts import Service, eager_bases, objects, segments, served


async def test_a_job_goes_on_from_an_empty_directory(tmp_path, url):
    async with Service(tmp_path / "a", url) as first:
        await first.send((1, "one"), (2, "two"))
        await first.crash()
    shutil.rmtree(tmp_path / "a")
    async with Service(tmp_path / "b", url, first.target) as second:
        await second.send((2, "deux"))
        assert await second.rows() == {1: "one", 2: "deux"}
    assert first.target.items == [(1, "one"), (2, "two"), (2, "deux")]


async def test_the_remote_stays_small_under_churn_and_keeps_state_that_left_memory(tmp_path, url):
    expected = {}
    async with Service(tmp_path / "a", url, cache_bytes=1 << 20) as service:
        for _ in range(12):
            expected |= {key: os.urandom(20_000) for key in range(150)}
            await service.send(*expected.items())
        await service.rows()
        await until(lambda: sum(objects(url).values()) < 30 << 20)
    assert service.job.metrics().checkpoints.remote.uploaded_bytes > 60 << 20
    async with Service(tmp_path / "b", url, service.target) as again:
        assert await again.rows() == expected


async def test_a_directory_that_is_up_to_date_is_used_and_an_outdated_one_is_replaced(tmp_path, url):
    target = (await served(tmp_path / "a", url, (1, "one"))).target
    again = await served(tmp_path / "a", url, (2, "two"), target=target)
    assert again.job.metrics().checkpoints.remote.downloaded_bytes == 0
    await served(tmp_path / "b", url, (3, "three"), target=target)
    back = await served(tmp_path / "a", url, target=target)
    assert back.final == {1: "one", 2: "two", 3: "three"}
    assert len(target.items) == 3


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_directory_that_is_ahead_counts_only_if_no_other_has_gone_on(tmp_path, folder, replaced):
    async with Service(tmp_path / "a", folder, confirm_timeout=0.05) as first:
        (tmp_path / "remote").rename(tmp_path / "away")
        with pytest.raises(InboxUnconfirmed):
            await first.send((1, "unconfirmed"))
        await until(lambda: first.job.problems)
        await first.crash()
    (tmp_path / "away").rename(tmp_path / "remote")
    assert first.target.items == []
    if replaced:
        await served(tmp_path / "b", folder, target=first.target)
    await served(tmp_path / "a", folder, target=first.target)
    elsewhere = await served(tmp_path / "c", folder, target=first.target)
    assert list(elsewhere.final.items()) == first.target.items == ([] if replaced else [(1, "unconfirmed")])


async def test_a_directory_of_the_first_release_is_uploaded_with_its_records_in_flight(tmp_path, url):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "state.mdb").write_bytes(gzip.decompress((format_1.FOLDER / "state.mdb.gz").read_bytes()))
    flow, _ = format_1.program(stuck=False)

    async def cannot_open():
        raise OSError("not on this machine")
        yield

    flow.resource(asynccontextmanager(cannot_open))
    with pytest.raises(FlowletError, match="not on this machine"):
        await flow.run(checkpoints=Checkpoints(tmp_path / "old", remote=url))
    with open_image(tmp_path / "old") as image:
        assert read_manifest(image)["format"] > 1  # So the first release cannot go on behind the remote's back.
    flow, ledger = format_1.program(stuck=False)
    await flow.run(checkpoints=Checkpoints(tmp_path / "new", remote=url, must_exist=True))
    assert sorted(ledger.lines) == (format_1.FOLDER / "expected.txt").read_text().splitlines()


async def test_an_obstore_store_serves_as_a_url_does(tmp_path, s3):
    for number, remote in enumerate([from_url(s3), LocalStore(tmp_path / "remote", mkdir=True), MemoryStore()]):
        first = await served(tmp_path / f"a{number}", remote, (1, "one"))
        assert (await served(tmp_path / f"b{number}", remote, target=first.target)).final == {1: "one"}


async def test_a_checkpoint_uploads_what_changed_and_an_idle_job_nothing(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(store, "_LEAST_OUTDATED_BYTES", 1 << 30)
    async with Service(tmp_path / "a", folder, cache_bytes=1 << 20, interval=0.005) as service:
        await service.send(*((key, os.urandom(10_000)) for key in range(400)))
        counters = service.job._supervisor.observer.remote
        await until(lambda: len(service.target.items) == 400 and not service.job._supervisor.run.coordinator.needed)
        await until(lambda: not service.job._supervisor.run.coordinator.budget.evicting)
        await service.job.checkpoint()
        before = counters.uploaded_bytes
        await service.send((1, "small"))
        await until(lambda: len(service.target.items) == 401 and not service.job._supervisor.run.coordinator.needed)
        await service.job.checkpoint()
        assert before > 4_000_000 and 0 < counters.uploaded_bytes - before < 20_000
        listed = segments(folder)
        await asyncio.sleep(0.05)
        assert segments(folder) == listed


async def test_a_download_tells_its_progress(tmp_path, folder, monkeypatch, caplog):
    first = await served(tmp_path / "a", folder, (1, "one"))
    monkeypatch.setattr(download, "_BETWEEN_REPORTS_SECONDS", 0)
    with caplog.at_level(logging.INFO, "flowlet"):
        await served(tmp_path / "b", folder, target=first.target)
    shares = [record.args[1] for record in caplog.records if "has downloaded" in record.msg]
    assert shares == sorted(shares) and 0 < shares[0] < shares[-1] == 100


async def test_a_replaced_owner_confirms_nothing_also_after_a_collection(tmp_path, url, monkeypatch):
    eager_bases(monkeypatch)
    with pytest.raises(FencedError, match="newer start"):
        async with Service(tmp_path / "a", url, job={"restart": Restart(5, backoff=0)}) as old:
            await old.send((0, "old"))
            await old.rows()
            await old.job.checkpoint()
            await until(lambda: old.target.items)
            async with Service(tmp_path / "b", url, old.target) as new:
                claimed = max(key for key, size in objects(url).items() if size == len(CLAIM))
                while segments(url)[0][-20:] < f"{int(claimed[-20:]) + 5:020}":
                    await new.send((1, "new"))
                with pytest.raises((InboxUnconfirmed, InboxClosed), match="newer start"):
                    await old.send((2, "too late"))
                assert await new.rows() == {0: "old", 1: "new"}
    assert old.job.metrics().restarts == 0
    assert (2, "too late") not in old.target.items


async def test_an_idle_owner_finds_out_that_it_is_replaced(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(store, "_BETWEEN_LOOKS_SECONDS", 0.01)
    with pytest.raises(FencedError):
        async with Service(tmp_path / "a", folder) as old, Service(tmp_path / "b", folder):
            await old.job.wait()


async def test_a_start_that_sleeps_through_a_collection_claims_again(tmp_path, folder, monkeypatch):
    eager_bases(monkeypatch)
    claim, sent = log.claim, []

    async def sleepy(found):
        while segments(folder)[0] < f"log/{found.log.last + 3:020}":
            sent.append((len(sent), "meanwhile"))
            await old.send(sent[-1])
        return await claim(found)

    with pytest.raises(FencedError):
        async with Service(tmp_path / "a", folder) as old:
            monkeypatch.setattr(start, "claim", sleepy)
            assert (await served(tmp_path / "b", folder, target=old.target)).final == dict(sent)


def test_a_draft_is_sound_after_a_value_has_shrunk(tmp_path):
    (tmp_path / "draft").mkdir()
    draft = Draft(tmp_path / "draft")
    draft.apply(([], [], [(b"b", sealed(b"b", bytes(size)))]) for size in (9000, 3000))
    draft.install(tmp_path, {})
    check_pages(tmp_path / "state.mdb")
    with open_image(tmp_path) as image:
        assert dict(image.scan()) == {b"b": bytes(3000)}


async def test_many_starts_without_a_checkpoint_leave_a_remote_that_starts(tmp_path, folder, monkeypatch):
    eager_bases(monkeypatch)
    for number in range(7):
        async with Service(tmp_path / str(number), folder) as service:
            assert await service.rows() == {}
            await service.crash()
    assert not [key for key in objects(folder) if key.startswith("bases/")]


async def test_bases_that_are_cut_short_do_not_pile_up(tmp_path, folder, monkeypatch):
    eager_bases(monkeypatch)
    monkeypatch.setattr(store, "_BETWEEN_LOOKS_SECONDS", 0.001)
    create, failed = Folder.create, []

    async def failing(bucket, key, data):
        if key.startswith("bases/") and key.endswith("-1"):
            failed.append(key)
            raise RemoteFailure("not this one")
        return await create(bucket, key, data)

    monkeypatch.setattr(Folder, "create", failing)
    async with Service(tmp_path / "a", folder) as service:
        while len(failed) < 4:
            await service.send((1, "one"))
    assert len({key.rpartition("-")[0] for key in objects(folder) if key.startswith("bases/")}) <= 1
