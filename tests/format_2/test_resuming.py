"""If one of these fails, users' state no longer opens whole. The fix is never in the fixtures."""

import asyncio
import shutil
import subprocess
import sys

import pytest

from flowlet.store import addresses
from flowlet.store.base import Changes
from flowlet.store.lmdb_store import LmdbStore
from tests.format_2 import NAMES
from tests.format_2.archives import ROOT, archive_of, program_of, unpack
from tests.format_2.reading import Stored
from tests.sketch_library import needs_datasketches

soak = pytest.mark.soak
SKETCHES = pytest.param("sketches", marks=needs_datasketches)
IN_ONE_PROCESS = [SKETCHES if name == "sketches" else name for name in NAMES if not name.startswith("workers")]


def folders(parent, *names):
    for name in names:
        (parent / name).mkdir()
    return [parent / name for name in names]


def left_in(folder):
    return Stored(folder / "state").sizes()


@pytest.mark.parametrize("name", IN_ONE_PROCESS)
async def test_it_resumes_and_ends_as_a_run_that_never_stopped(name, tmp_path, caplog):
    caplog.set_level("INFO", "flowlet")
    resumed, unstopped = folders(tmp_path, "resumed", "unstopped")
    expected = unpack(name, resumed)
    assert await program_of(name, resumed).resume() == expected
    assert "is filled" not in caplog.text or name == "changed"  # A fill would hide a loss.
    assert await program_of(name, unstopped).never_stop() == expected
    # A table of expiries that is no longer read shows in no result.
    left, wanted = left_in(resumed), left_in(unstopped)
    if name == "service":  # Years have passed for one of the two, and ids share a timer if they come in one batch.
        assert left.keys() == wanted.keys() and left["visits", "ids"] == 1
    else:
        assert left == wanted


@pytest.mark.parametrize(("name", "step", "parallelism"), [("steps", "asof", 3), ("values", "warm", 2)])
async def test_it_resumes_with_another_parallelism(name, step, parallelism, tmp_path):
    expected = unpack(name, tmp_path)
    assert await program_of(name, tmp_path, parallelism=parallelism).resume() == expected
    assert len(Stored(tmp_path / "state").steps[step]["subtasks"]) == parallelism


async def test_a_remote_fills_an_empty_directory(tmp_path):
    expected = unpack("remote", tmp_path)
    shutil.rmtree(tmp_path / "state")
    assert await program_of("remote", tmp_path).resume() == expected


async def test_a_cache_uploads_what_its_remote_lacks(tmp_path):
    expected = unpack("remote", tmp_path)
    assert await program_of("remote", tmp_path).resume() == expected
    assert await program_of("remote", tmp_path).resume("elsewhere") == expected
    assert Stored(tmp_path / "elsewhere").sizes() == left_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("workers", 2),
        ("workers", 3),
        ("workers_remote", 2),
        ("workers_followed", 2),
        ("workers_savepoint", None),
        pytest.param("workers", 1, marks=soak),
        *[
            pytest.param(name, workers, marks=soak)
            for name in ("workers_remote", "workers_followed")
            for workers in (1, 3)
        ],
        *[pytest.param("workers_savepoint", workers, marks=soak) for workers in (2, 3)],
    ],
)
async def test_the_state_of_two_workers_resumes_with_any_number(name, workers, tmp_path):
    expected = unpack(name, tmp_path)
    generations = set(tmp_path.glob("*/workers/*"))
    assert await program_of(name, tmp_path).resume(workers) == expected
    if workers == 2:  # A new division would hide a changed rule for keys or splits.
        assert all(generation.exists() for generation in generations)


async def test_a_savepoint_at_a_url_resumes(tmp_path):
    expected = unpack("workers_savepoint", tmp_path)
    assert await program_of("workers_savepoint", tmp_path).resume(at_url=True) == expected


@pytest.mark.parametrize("name", ["workers", pytest.param("workers_followed", marks=soak)])
async def test_workers_are_expected_to_give_what_one_does_that_never_stops(name, tmp_path, unpacked):
    expected = (unpacked(name) / "expected.txt").read_text(encoding="utf-8").splitlines()
    assert await program_of(name, tmp_path).never_stop() == expected


def test_the_writer_refuses_to_overwrite():
    assert all(archive_of(name).exists() for name in NAMES)
    ended = subprocess.run([sys.executable, "-m", "tests.format_2"], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1 and f"refusing to overwrite {', '.join(NAMES)}:" in ended.stderr


@soak
@pytest.mark.parametrize("name", ["steps", "values", "service", "changed", SKETCHES])
async def test_the_outcome_depends_on_each_stored_table(name, tmp_path):
    async def outcome(folder, lost=None):
        expected = unpack(name, folder)
        if lost:
            await clear(folder / "state", *lost)
        try:
            async with asyncio.timeout(5):  # Tables that contradict each other can keep a step busy for ever.
                return await program_of(name, folder).resume() == expected, left_in(folder)
        except Exception:
            return False, None

    whole = await outcome(*folders(tmp_path, "whole"))
    assert whole[0]
    unpack(name, *folders(tmp_path, "stored"))
    stored = Stored(tmp_path / "stored/state")
    tables = sorted(stored.tables(addresses.COLD) | stored.tables(addresses.JOURNAL))
    unnoticed = [table for table in tables if await outcome(*folders(tmp_path, " ".join(table)), table) == whole]
    # Any later timer of a key expires its earlier records too.
    assert unnoticed == ([("joined", "agenda", "pair agenda")] if name == "values" else [])


async def clear(directory, step, *table):
    stored, changes = Stored(directory).steps[step], Changes()
    for section in (addresses.COLD, addresses.JOURNAL):
        changes.clear(addresses.span_of(addresses.table(stored["id"], section, stored["tables"].index(list(table)))))
    store = LmdbStore(directory / "state.mdb")
    try:
        await store.write(changes)
    finally:
        store.close()
