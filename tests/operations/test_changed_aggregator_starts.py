"""A start with a changed aggregator can be foreseen, and killed after any write."""

import shutil

import pytest

from flowlet import Checkpoints, Job
from flowlet.checkpoint.definitions import compare
from tests.checkpoints.killing import live
from tests.checkpoints.parts import at_rest, job_in, stored
from tests.helpers import until
from tests.operations import changing
from tests.operations.changing import FIRST, SECOND, THIRD


@pytest.fixture
async def state(tmp_path):
    """Of the old program: some is on disk, and some in the journals."""
    for chunks, cache_bytes in (([FIRST], 1), ([FIRST, SECOND], 1 << 20)):
        async with job_in(tmp_path / "state", changing.program(False, *chunks)[0], cache_bytes=cache_bytes) as job:
            await at_rest(job)
    return tmp_path / "state"


async def outcome(directory, new, **options):
    # The last record closes the windows.
    flow, sink = changing.program(new, FIRST, SECOND, [*THIRD, (6, 20, 0)])
    async with Job(flow, checkpoints=Checkpoints(directory), **options) as job:
        await until(lambda: len(sink.items) == 6 * 5)
        tables = {name: job.table(name).items(fresh=True) for name in ("other", "renamed", "groups")}
        return sorted(sink.items, key=repr), {name: dict([row async for row in tables[name]]) for name in tables}


async def test_the_manifest_and_the_plan_alone_say_what_a_start_would_do(state):
    steps, nodes = stored(state)[0]["steps"], changing.program(True)[0]._graph.nodes
    verdicts = {node.name: compare(steps[node.name], node, [])[:2] for node in nodes}
    assert {name: verdict for name, verdict in verdicts.items() if verdict != ("keep", "")} == {
        "parts": ("convert", "its agg.Fields gains 'all', which starts empty, and loses 'top', whose data is given up"),
        "other": ("convert", "its state is converted with in_cents for its new aggregator"),
        "renamed": ("keep", "its aggregator's old name is an alias"),
        "groups": ("convert", "its new aggregator is computed from the rows of each group"),
    }


async def test_a_start_that_is_killed_after_any_write_leaves_the_old_state_or_the_new(state, tmp_path):
    live(changing.__name__, tmp_path)
    async with job_in(shutil.copytree(state, tmp_path / "saving"), changing.program(False, FIRST, SECOND)[0]) as job:
        await job.savepoint(tmp_path / "savepoint")
    new, old = (
        await outcome(tmp_path / "fresh", True, from_savepoint=tmp_path / "savepoint"),
        await outcome(state, False),
    )
    assert new[1] == {
        "other": {key: (100 * (5 + 2 * key) + 7 + key) / 2 for key in range(6)} | {6: 0},
        "renamed": dict.fromkeys(range(6), 3) | {6: 1},
        "groups": {0: {"n": 4, "most": 3}, 1: {"n": 3, "most": 3}},
    }
    assert {"n": 3, "all": [7]} in [result.value for result in new[0]]
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) > 5
    for directory in killed:
        if not (directory / "last").exists():
            assert await outcome(shutil.copytree(directory, directory.with_suffix(".back")), False) == old
        assert await outcome(directory, True) == new
