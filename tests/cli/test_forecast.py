"""`flowlet plan --state` says what the start then does."""

import asyncio
import re
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner

from flowlet import Checkpoints, Job, StateError
from flowlet.api.target import load_flow
from flowlet.checkpoint.manifest import read_manifest
from flowlet.cli import main
from flowlet.cluster import Cluster
from flowlet.store.image import open_image
from flowlet.store.lmdb_file import FILE_NAME
from tests.helpers import crash, until, write_json_lines
from tests.tables.flows import contents

JOB = """\
import asyncio
from dataclasses import dataclass
from flowlet import *
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource

@dataclass
class Seen:
    count: int

def see(seen, record):
    return Seen((seen.count if seen else 0) + 1), record

def doubled(accumulator):
    return accumulator

def make(changes: set[str] = set(), stuck: bool = False, follow: bool = True):
    async def slow(record):
        await asyncio.sleep(3600 if stuck else 0)
        return record

    flow = Flow("orders")
    polling = {"follow": True, "poll_interval": 0.01}
    source = JsonLinesSource("in.jsonl", **polling if follow else {})
    orders = flow.source(source, time=EventTime(1, unit="s"), name="orders")
    flow.source(JsonLinesSource("quiet.jsonl", **polling), name="quiet").for_each(print, name="print")
    keyed = orders.key_by(0, name="by key")
    parts = {"n": agg.Count(), "sum": agg.Sum(1)} | ({"most": agg.Max(1)} if "part" in changes else {})
    aggregator = agg.Collect(1) if "aggregator" in changes else agg.Fields(**parts)
    migrate = doubled if "migrate" in changes and "aggregator" not in changes and "part" not in changes else None
    totals = keyed.aggregate(aggregator, name="totals", migrate=migrate, parallelism=1 + ("wider" in changes))
    counts = keyed.aggregate(agg.Count(), name="counts")
    odd = (totals if "rewired" in changes else counts).filter(lambda row: row.key % 2, name="odd")
    odd.group_by(lambda row: row.key % 3, name="thirds").aggregate(agg.Count(), name="sizes")
    if "table" in changes:
        totals.map_values(str, name="texts").join(counts, name="both")
    if "no window" not in changes:
        size = 20 if "size" in changes else 10
        keyed.window(windows.Tumbling(size)).aggregate(agg.Count(), name="tens").for_each(id, name="shown")
    seen = keyed.stateful_map(see, name="renamed" if "name" in changes else "seen")
    if "no call" not in changes:
        seen = seen.map_async(slow, name="call", concurrency=1)
    seen.sink(JsonLinesSink("out.jsonl"), name="out")
    return flow
"""
CHANGES = ["part", "aggregator", "migrate", "wider", "rewired", "table", "no window", "size", "name", "no call"]
STEPS = ["totals", "counts", "odd", "thirds", "sizes", "tens", "seen", "call", "orders"]
REWOUND = datetime(1970, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "deployed.py").write_text(JOB)
    write_json_lines(tmp_path / "in.jsonl", [[number % 7, number] for number in range(35)])
    write_json_lines(tmp_path / "quiet.jsonl", [])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("deployed", None)


def job(changes=(), *, workers=None, checkpoints=None, stuck=False, follow=True, **options):
    arguments = {"changes": set(changes), "stuck": stuck, "follow": follow}
    options["checkpoints"] = checkpoints or Checkpoints("state")
    if workers:
        return Cluster("deployed.py:make", workers, arguments=arguments, **options)
    return Job(load_flow("deployed.py:make", arguments), **options)


async def has_read(running):
    async with asyncio.timeout(30):
        while sum((await contents(running, "counts")).values()) < 35:
            await asyncio.sleep(0.005)


async def store(*, killed=False, **options):
    async with job(stuck=killed, **options) as running:
        await has_read(running)
        if killed:
            await running.checkpoint()
            await crash(running)


async def plan(*flags, changes=(), state=("--state", "state")):
    """Its exit status, its output, and by action the steps and reasons."""
    arguments = ["plan", "deployed.py:make", *state, "--set", f"changes={','.join(changes)}", *flags]
    done = await asyncio.to_thread(partial(CliRunner().invoke, main, arguments, catch_exceptions=False))
    said = {action: {} for action in ("keep", "convert", "drop", "new", "fill", "refuse", "note")}
    for line in done.output.splitlines():
        if line.startswith("  "):
            action, *step, reason = re.split("  +", line.strip(), maxsplit=2)
            said[action].setdefault("".join(step), []).append(reason)
    return done.exit_code, done.output, said


def ids():
    with open_image(Path("state")) as image:
        return {name: step["id"] for name, step in read_manifest(image)["steps"].items()}


@pytest.mark.parametrize("seed", [*range(6), *[pytest.param(seed, marks=pytest.mark.soak) for seed in range(6, 200)]])
async def test_a_start_does_what_was_said(folder, seed):
    random = Random(seed)
    await store(killed=random.random() < 0.4)
    for turn in range(3):
        changes, dropped = (random.sample(each, random.randrange(4)) for each in (CHANGES, STEPS))
        changes = [each for each in changes if each != "migrate" or not turn]  # It suits only the first aggregator.
        rewinds = random.random() < 0.15
        flags = [f"--drop-state={name}" for name in dropped] + [f"--rewind-to={REWOUND.isoformat()}"] * rewinds
        before, data = ids(), (folder / "state" / FILE_NAME).read_bytes()
        status, output, said = await plan(*flags, changes=changes)
        assert (folder / "state" / FILE_NAME).read_bytes() == data
        starting, runs = job(changes, drop_state=dropped, rewind_to=REWOUND if rewinds else None), []
        starting._supervisor.on_new_run = lambda run, runs=runs: runs.append((run, run.execution.fills))
        try:
            async with starting:
                await starting.checkpoint()
        except StateError as error:
            refusals = [reason for reasons in said["refuse"].values() for reason in reasons]
            assert (status, sorted(refusals)) == (1, sorted(str(error).splitlines())), output
            continue
        assert status == 0, output
        (run, fills), after = runs[0], ids()
        restored = {name for name in before if after.get(name) == before[name]}
        # The groups of a group_by that starts afresh are cleared where they are.
        assert restored - {"sizes"} == {
            name for name in after if name in before and name not in said["drop"] | said["convert"]
        } - {"sizes"}, output
        assert {name for name in before if name not in after} <= said["drop"].keys(), output
        assert {name for name in after if name not in before} <= said["new"].keys() | said["fill"].keys(), output
        assert {name for name, step in run._writer.fit.manifest["steps"].items() if step.get("converted")} == said[
            "convert"
        ].keys()
        direct = {fill.step for fill in fills}
        assert direct <= said["fill"].keys(), output
        assert all(name not in before or name in said["drop"] for name in said["fill"].keys() - direct), output


async def test_it_names_every_action_and_all_refusals():
    await store()
    status, output, said = await plan(
        "--drop-state=thirds", "--drop-state=tpyo", changes=["part", "table", "size", "name"]
    )
    assert status == 1 and output.endswith("The start would be refused, for 2 reasons.\n")
    assert said["refuse"].keys() == {"tens", "seen"} and said["drop"].keys() == {"thirds", "sizes"}
    assert said["convert"] == {"totals": ["its agg.Fields gains 'most', which starts empty"]}
    assert said["fill"] == {
        "thirds": ["from 'odd'"],
        "sizes": ["from 'thirds'"],
        "texts": ["from 'totals'"],
        "both": ["from 'counts'"],
    }
    assert "renamed" in said["new"] and "counts" in said["keep"] and "'tpyo'" in said["note"][""][0]
    assert (await plan(changes=["rewired"]))[2]["fill"] == {"odd": ["from 'totals', and loses any other rows"]}
    assert (await plan("--drop-state=counts"))[2]["fill"] == {
        "odd": ["warning: loses all the rows of 'counts', which starts empty"]
    }


async def test_beside_a_running_job_it_says_whether_a_clean_stop_would_help(project):
    worker = project.start("--set", "stuck=true", "--state", "state", "--interval", "0.05", target="deployed.py:make")
    async with asyncio.timeout(60):
        while (answer := await plan(changes=["no call"]))[0] != 1:
            await asyncio.sleep(0.05)
    assert "records in flight" in answer[1] and "accepted after a clean stop" in answer[1]
    assert (await plan("--clean-stop", changes=["no call"]))[0] == 0
    assert worker.poll() is None


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30])
async def test_a_class_that_no_longer_loads_is_refused(monkeypatch, cache_bytes):
    async with job(checkpoints=Checkpoints("state", cache_bytes=cache_bytes)) as running:
        await has_read(running)
    monkeypatch.delattr(sys.modules["deployed"], "Seen")
    status, _, said = await plan()
    assert status == 1 and "Bring back the class" in said["refuse"]["seen"][0]
    assert (await plan("--drop-state=seen"))[0] == 0


async def test_it_finds_the_state_where_a_start_would(folder):
    assert (await plan())[:2] == (0, f"{folder}/state has no checkpoint, so every step starts empty\n")
    assert (await plan("--must-exist"))[0] == 1 and not (folder / "state").exists()
    url = f"file://{folder}/remote"
    async with job(checkpoints=Checkpoints("state", remote=url)) as running:
        await has_read(running)
        await running.savepoint("saved")
    places = ["--state saved", "--state new --from-savepoint saved", f"--state {url}", f"--remote {url}"]
    for place in (*places, f"--state state --remote {url}"):
        status, output, said = await plan(changes=["size"], state=place.split())
        assert (status, list(said["refuse"])) == (1, ["tens"]), output
    status, output, _ = await plan()
    with pytest.raises(StateError, match="is a cache of") as refusal:
        await job().__aenter__()
    assert status == 1 and str(refusal.value) in output
    assert (await plan(state=["--remote", f"{url}-other"]))[0] == 0
    assert "has none of that state" in (await plan("--remote", f"{url}-other"))[1]
    status, _, said = await plan(state=["--state", "saved", "--remote", f"{url}-other"])
    assert status == 0 and "tens" in said["keep"] and not (folder / "remote-other").exists()
    assert "--drop-state needs --state" in (await plan("--drop-state=tens", state=()))[1]


@pytest.mark.soak
async def test_the_stores_of_several_workers_count_together():
    await store(workers=2)
    assert "belongs to 2 workers" in (await plan())[2]["refuse"][""][0]
    status, output, said = await plan("--workers=3", changes=["table", "part"])
    assert status == 0 and "rescaled from 2 to 3" in output and "send" not in output
    assert said["fill"].keys() == {"texts", "both"} and said["convert"].keys() == {"totals"}
    assert (await plan("--workers=2", changes=["name", "size"]))[2]["refuse"].keys() == {"seen", "tens"}


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(20))
async def test_a_cluster_is_refused_just_when_that_was_said(seed):
    random = Random(seed)
    await store(workers=2, killed=random.random() < 0.5)
    changes, dropped = (random.sample(each, random.randrange(3)) for each in (CHANGES, STEPS))
    workers = random.randint(1, 3)
    status, output, _ = await plan(
        f"--workers={workers}", *[f"--drop-state={each}" for each in dropped], changes=changes
    )
    try:
        async with job(changes, workers=workers, drop_state=dropped):
            assert status == 0, output
    except StateError as error:
        assert status == 1 and all(line in output for line in str(error).splitlines()), output


@pytest.mark.soak
async def test_workers_rebuild_groups_only_after_a_clean_stop():
    await store(workers=2, killed=True)
    status, output, _ = await plan("--workers=2", "--drop-state=thirds")
    assert status == 1 and "accepted after a clean stop" in output
    with pytest.raises(StateError, match="the groups of step 'thirds' are made anew"):
        async with job(workers=2, drop_state=["thirds"]):
            pass


@pytest.mark.soak
async def test_workers_fill_from_a_table_whose_input_has_ended(caplog):
    async with job(workers=2, follow=False) as running:
        await has_read(running)
        await until(lambda: running.metrics().steps["shown"].records_in == 26)
    assert (await plan("--workers=2", "--drop-state=sizes", "--set=follow=no"))[0] == 0
    caplog.set_level("INFO", "flowlet")
    async with job(workers=2, follow=False, drop_state=["sizes"]) as running:
        assert await contents(running, "sizes") == {0: 1, 1: 1, 2: 1}
    assert "is filled from a table whose input has ended" in caplog.text
