"""Steps that skip their records, or send them to the dead letters."""

import pytest

from flowlet import Flow, Job
from flowlet.connectors.memory import IterableSource
from tests.diagnosis.parts import Discard, skip, skipping
from tests.helpers import Scripted


def parsing(source, on_error="dead_letter", **options):
    flow = Flow("parsing", **options)
    flow.source(source).map(int, name="parse", on_error=on_error).sink(Discard())
    flow.dead_letters.sink(Discard())
    return flow


@pytest.mark.parametrize(
    ("on_error", "good", "bad", "problems"),
    [
        ("dead_letter", 0, 3, ["100% of its records fail"]),
        ("skip", 90, 10, ["10% of its records fail"]),
        ("skip", 90, 9, []),
        ("dead_letter", 2000, 10, []),
    ],
)
async def test_many_failures_are_a_finding_and_a_few_are_not(on_error, good, bad, problems):
    async with Job(parsing(IterableSource(["1"] * good + ["x"] * bad), on_error)) as job:
        await job.wait()
    assert [found.problem for found in job.diagnose()] == problems
    assert all(found.step == "parse" and "ValueError: invalid" in found.evidence for found in job.diagnose())


async def test_the_finding_stays_until_records_succeed_and_quotes_none_that_is_private():
    async with skipping(parsing(source := Scripted(), log_records=False)) as job:
        source.add("ann@example.org")
        await skip(job)
        [found] = await skip(job, 60)
        assert "went to the dead letters" in found.evidence and "ann@" not in found.evidence
        source.add("1")
        assert await skip(job) == []
