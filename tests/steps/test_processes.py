"""Real processes: SIGKILL with state on disk and a changing parallelism, and several workers."""

from random import Random

import pytest

from flowlet import Checkpoints
from flowlet.cluster import Cluster
from tests.checkpoints.killing import live
from tests.helpers import read_json_lines, write_json_lines
from tests.steps import killed
from tests.steps.flows import by_key


@pytest.fixture
def expected(tmp_path):
    """Each record comes twice, and none is late. No two have the same time."""
    random = Random(1)
    records = [{"n": n, "ts": n, "key": random.randrange(5), "page": random.randrange(3)} for n in range(600)]
    write_json_lines(tmp_path / "in.jsonl", sorted(records * 2, key=lambda record: record["ts"] + random.randrange(50)))
    last, held, rows = {}, {}, []
    for record in records:
        if record["ts"] >= last.get(pair := (record["key"], record["page"]), -20) + 20:
            last[pair] = record["ts"]
            held[record["key"]], outputs = killed.in_twos(held.get(record["key"]), record)
            rows += outputs
    return by_key(rows)


def test_sigkill_loses_and_doubles_nothing(expected, tmp_path):
    for nth in (4, 5):
        assert live(killed.__name__, tmp_path, nth) == (True, ["durable"])
    assert live(killed.__name__, tmp_path) == (False, [])
    assert by_key(read_json_lines(tmp_path / "out.jsonl")) == expected


async def test_two_workers_give_what_one_does(expected, tmp_path, monkeypatch):
    monkeypatch.setenv(killed.VARIABLE, str(tmp_path))
    async with Cluster("tests.steps.killed:flow", 2, checkpoints=Checkpoints(tmp_path / "state", interval=0.1)) as job:
        await job.wait()
    assert by_key(read_json_lines(tmp_path / "out.jsonl")) == expected
