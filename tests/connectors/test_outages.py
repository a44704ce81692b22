import logging

from flowlet import Flow, Sink
from flowlet.connectors.memory import IterableSource
from flowlet.connectors.outages import Health, Outage
from tests.helpers import until


class Brief(Outage):
    longest_pause_seconds = 0


async def test_an_outage_is_logged_once_with_job_step_and_server_and_without_the_secret(caplog):
    class Flaky(Sink):
        tries = 0

        def describe(self):
            return {"password": "open sesame"}

        async def write(self, records):
            health = Health(lambda problem: None)
            with health.unless_done_in(0, "the gate is silent"):
                await until(lambda: health.troubled)
                await health.persist("the gate", self.knock)

        async def knock(self):
            self.tries += 1
            if self.tries < 3:
                raise Brief("the gate refuses open sesame")

    caplog.set_level(logging.INFO, "flowlet")
    flow = Flow("cave")
    flow.source(IterableSource([1])).sink(Flaky(), name="out")
    await flow.run()
    assert [(each.job, each.step, each.getMessage()) for each in caplog.records if "gate" in each.getMessage()] == [
        ("cave", "out", "cave/out: the gate refuses ***. Trying again until it works"),
        ("cave", "out", "cave/out: the gate works again"),
    ]
