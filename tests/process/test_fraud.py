import subprocess
import sys
from dataclasses import replace

from examples import fraud
from examples.fraud import RULES, Alert, Payment
from flowlet.testing import Harness

PROBE, STRIKE = Payment("a", 0, 0.5), Payment("a", 30_000, 800)


def test_the_example_runs_as_it_is():
    done = subprocess.run([sys.executable, fraud.__file__], capture_output=True, text=True, check=True)
    assert done.stdout == "card test: card stolen paid 0.10, then 900.00\n"


async def test_a_strike_after_a_probe_is_reported_once_across_a_restart():
    async with Harness(fraud.flow) as h:
        await h.send("rules", *RULES)
        await h.send("payments", PROBE)
        await h.restart()
        await h.send("payments", replace(STRIKE, card="b"), STRIKE, STRIKE)
        assert h.take("alerts") == [Alert("card test", PROBE, STRIKE)]


async def test_a_probe_is_forgotten_when_its_time_is_up():
    async with Harness(fraud.flow) as h:
        await h.send("rules", *RULES)
        await h.send("payments", PROBE, replace(STRIKE, at_ms=60_000), Payment("b", 70_000, 5), STRIKE)
        assert h.take("alerts") == []


async def test_a_withdrawn_rule_stops_matching():
    async with Harness(fraud.flow) as h:
        await h.send("rules", *RULES, replace(RULES[0], name="other"))
        await h.send("payments", PROBE)
        await h.send("rules", replace(RULES[0], active=False))
        await h.send("payments", STRIKE)
        await h.end()
        assert h.take("alerts") == [Alert("other", PROBE, STRIKE)]
