"""The flows of the tests that look at a cluster as its operator does."""

import asyncio
import logging
import os
import time
from pathlib import Path

from flowlet import EventTime, Flow, Sink, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource

FOLDER = Path(os.environ.get("WATCHED", "."))
PASSWORD = "correct-horse"

log = logging.getLogger("shop")
log.warning("loaded")
flow = Flow("shop")
seen = flow.counter("seen", labels=["page"])
last = flow.gauge("last")
sizes = flow.histogram("sizes", buckets=[10])
visits = flow.meter("visits")


class Moody(Sink):
    divisible = True

    @property
    def problem(self):
        return "no answer" if (FOLDER / f"outage-{os.getpid()}").exists() else None

    async def write(self, records):
        await asyncio.sleep(0)


def check(view):
    seen.inc(page=view["page"])
    last.set(view["ts"])
    sizes.observe(1)
    visits.mark()
    if "nap" in view:
        time.sleep(view["nap"])
    if "say" in view:
        log.info("says %s", view["say"], extra={"order": {"id": 7}})
        log.debug("mutters")
        logging.getLogger("flowlet").warning("connects to db://me:%s@host", PASSWORD)
    return 1 / view.get("divisor", 1) and view


def trip(view):
    if "trap" in view and (trap := FOLDER / view["trap"]).exists():
        trap.unlink()
        raise ValueError("tripped")
    return view


source = JsonLinesSource(FOLDER / "in" / "*.jsonl", follow="FOLLOW" in os.environ)
views = flow.source(source, time=EventTime(lambda view: view["ts"], unit="s"), name="views")
by_page = views.map(check, name="check", on_error="skip").map(trip, name="trip").key_by("page", name="page")
counts = by_page.window(windows.Tumbling(10)).aggregate(agg.Count(), name="count")
counts.map(lambda result: result.value, name="value").sink(JsonLinesSink(FOLDER / "out.jsonl"), name="out")
by_page.sink(Moody(), name="moody")
