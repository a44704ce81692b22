"""A worker that holds nothing for a step does not speak for the job in `flowlet plan --state`."""

import sys

import pytest

from flowlet import Checkpoints
from flowlet.cluster import Cluster
from tests.cli.test_forecast import REWOUND, plan
from tests.helpers import until, write_json_lines

JOB = """\
from flowlet import *
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource

def make(changes: set[str] = set()):
    flow = Flow("spending")
    source = JsonLinesSource("orders-*.jsonl", follow=True, poll_interval=0.01)
    by_user = flow.source(source, time=EventTime(1, unit="s"), name="orders").key_by(0, name="by user")
    spent = by_user.stateful_map(lambda _, order: (1, order), name="paid" if "name" in changes else "spent")
    spent.sink(JsonLinesSink("spent.jsonl"), name="out")
    totals = by_user.aggregate((agg.Collect if "aggregator" in changes else agg.Sum)(1), name="totals")
    totals.map_values(str, name="texts").join(by_user.aggregate(agg.Count(), name="counts"), name="both")
    return flow
"""


@pytest.fixture(autouse=True)
async def stored(tmp_path, monkeypatch):
    """There is one key, so one worker has no state. Only the first has the sink."""
    (tmp_path / "deployed.py").write_text(JOB)
    write_json_lines(tmp_path / "orders-1.jsonl", [["ann", 100]])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    output = tmp_path / "spent.jsonl"
    async with Cluster("deployed.py:make", 2, checkpoints=Checkpoints("state", interval=0.05)):
        await until(lambda: output.exists() and output.read_text())
    yield
    sys.modules.pop("deployed", None)


async def test_a_step_has_one_verdict_for_the_whole_job():
    status, output, said = await plan("--workers=2", changes=["name"])
    assert status == 1 and said["refuse"].keys() == {"spent"} and not said["drop"], output
    assert "for 1 reason." in output

    _, output, said = await plan("--workers=2", changes=["aggregator"])
    assert said["refuse"].keys() == {"totals"} and not said["drop"] and not said["fill"], output

    status, output, said = await plan("--workers=2", f"--rewind-to={REWOUND.isoformat()}")
    assert status == 0 and "out" in said["keep"] and "out" not in said["drop"], output
