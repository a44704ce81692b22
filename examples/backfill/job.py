"""Each shop's revenue for every ten seconds: the past from Parquet, and then the present from Kafka.

    make kafka
    .venv/bin/python -m examples.backfill.shop
    .venv/bin/flowlet run examples/backfill/job.py --state state/

The window in which the lake ends takes orders from both. Kill the worker at any time and start it again:
revenue.jsonl has each window once.
"""

from typing import Any

import polars as pl

from flowlet import EventTime, Flow, Source, WindowResult, agg, windows
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.kafka import KafkaSource
from flowlet.connectors.memory import Concat
from flowlet.connectors.parquet import ParquetSource

from .shop import BROKERS, EXPORTED, LAKE, TOPIC, Order


def as_row(result: WindowResult[str, dict[str, Any]]) -> dict[str, Any]:
    return {"shop": result.key, "start": result.start, **result.value}


flow = Flow("backfill")

# The lake stays in frames. The type tells the expressions which columns Kafka's messages have.
orders: Source[Any] = Concat(ParquetSource(LAKE), KafkaSource(BROKERS, TOPIC, type=Order, start=EXPORTED))
(
    flow.source(orders, time=EventTime("at", unit="ms", delay=1), name="orders")
    .filter(pl.col("paid"))
    .with_columns(net=pl.col("cents") * 100 // 119)
    .key_by("shop")
    .window(windows.Tumbling(10))
    .aggregate(agg.Fields(orders=agg.Count(), net_cents=agg.Sum("net")), name="totals")
    .map(as_row)
    .sink(JsonLinesSink("revenue.jsonl"), name="revenue")
)
