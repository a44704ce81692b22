"""An as-of join and calendar windows in real processes: killed, and divided among workers."""

from collections import Counter
from random import Random

import pytest

from flowlet import Checkpoints
from flowlet.cluster import Cluster
from flowlet.plan.graph import graph_of
from tests.checkpoints.killing import live
from tests.helpers import read_json_lines, write_json_lines
from tests.windows.test_calendar import at, period_of

from . import priced
from .test_asof import by_duckdb


@pytest.fixture
def check(tmp_path):
    random, sides = Random(0), []
    for name in ("in", "prices"):
        times = sorted(random.sample(range(at("2011-12-27"), at("2012-01-03"), 60_000), 1500))
        records = [[random.randrange(12), time, number] for number, time in enumerate(times)]
        records.sort(key=lambda record: record[1] + random.randrange(priced.DELAY_MS))
        sides.append([tuple(record) for record in records])
        for part in range(2):
            write_json_lines(tmp_path / f"{name}-{part}.jsonl", records[part::2])

    def check():
        pairs = read_json_lines(tmp_path / "pairs.jsonl")
        assert Counter((pair[2], pair[3]) for pair in pairs) == by_duckdb(*sides, 7_200_000)
        for name, zone_of in (("fixed", lambda key: priced.ZONES[0]), ("by key", priced.zone_of)):
            sums = Counter()
            for key, time, number in sides[0]:
                sums[key, str(period_of("day", zone_of(key), time))] += number
            assert sorted(read_json_lines(tmp_path / f"{name}.jsonl")) == sorted([*day, n] for day, n in sums.items())

    return check


@pytest.mark.parametrize("rounds", [1, pytest.param(4, marks=pytest.mark.soak)])
async def test_the_output_is_exact_after_kills_with_spilled_state_and_another_parallelism(tmp_path, check, rounds):
    for phase in ["durable", "published"] + ["encoding", "writing", "publishing"] * (rounds - 1):
        nth = {"durable": 20, "published": 8}.get(phase, 3)
        assert live("tests.joins.priced", tmp_path, phase, nth) == (True, [phase])
    assert 0 < len(read_json_lines(tmp_path / "pairs.jsonl")) < 1500
    await priced.make(tmp_path, 3).run(checkpoints=Checkpoints(tmp_path / "state"))
    check()


def test_workers_send_partial_results_only_for_a_fixed_zone(tmp_path):
    nodes = graph_of(priced.make(tmp_path)).nodes
    assert [node.combined is not None for node in nodes if node.kind == "window"] == [True, False]


@pytest.mark.soak
async def test_two_workers_give_the_same(tmp_path, check, monkeypatch):
    monkeypatch.setenv(priced.VARIABLE, str(tmp_path))
    async with Cluster("tests.joins.priced:flow", 2, checkpoints=Checkpoints(tmp_path / "state", interval=0.1)) as job:
        await job.wait()
    check()
