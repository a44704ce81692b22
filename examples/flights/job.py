"""Departures and delays for each airport and scheduled hour.

Planes leave out of schedule, so the records are out of order. An hour is closed once a flight has left that was
scheduled two hours after its end. The flights of that hour that leave later still go to late.jsonl.

    python -m examples.flights.data
    flowlet run examples/flights/job.py --state state/

With FLIGHTS=departures.parquet in the environment, it reads a Parquet copy of the data.
"""

import os
from datetime import timedelta
from typing import Any

from flowlet import EventTime, Flow, Source, WindowResult, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource

from .data import DEPARTURES, NEW_YORK


def as_row(result: WindowResult[str, dict[str, Any]]) -> dict[str, Any]:
    return {"airport": result.key, "hour": result.start.astimezone(NEW_YORK), **result.value}


flow = Flow("flights")

departures: Source[Any] = JsonLinesSource(DEPARTURES)
if "FLIGHTS" in os.environ:
    from flowlet.connectors.parquet import ParquetSource  # It needs the extra `frames`.

    departures = ParquetSource(os.environ["FLIGHTS"])
hours = (
    flow.source(departures, time=EventTime("scheduled", delay=timedelta(hours=2)), name="departures")
    .key_by("airport")
    .window(windows.Tumbling(timedelta(hours=1)))
)
figures = agg.Fields(flights=agg.Count(), mean_delay=agg.Mean("delay"), worst_delay=agg.Max("delay"))
hourly = hours.aggregate(figures, name="hours").map(as_row)

hourly.sink(JsonLinesSink("hourly.jsonl"), name="hourly")
hours.late.sink(JsonLinesSink("late.jsonl"), name="late")
