"""Each shop's revenue for every five seconds, from Kafka to Kafka, exactly once.

    make kafka
    .venv/bin/python -m examples.kafka.producer
    .venv/bin/flowlet run examples/kafka/worker.py --state state/

Kill the worker and start it again: the producer's terminal shows each window once.
"""

from typing import Any

from flowlet import EventTime, Flow, WindowResult, agg, windows
from flowlet.connectors.kafka import KafkaSink, KafkaSource

from .topics import BROKERS, ORDERS, REJECTED, REVENUE


def as_row(result: WindowResult[str, dict[str, Any]]) -> dict[str, Any]:
    return {"shop": result.key, "start": result.start, **result.value}


flow = Flow("revenue")

orders = KafkaSource(BROKERS, ORDERS, group="revenue")
(
    flow.source(orders, time=EventTime(delay=1, idle_after=5), on_error="dead_letter", name="orders")
    .key_by("shop")
    .window(windows.Tumbling(5))
    .aggregate(agg.Fields(orders=agg.Count(), cents=agg.Sum("cents")), name="totals")
    .map(as_row)
    .sink(KafkaSink(BROKERS, REVENUE, key="shop"), name="revenue")
)
flow.dead_letters.sink(KafkaSink(BROKERS, REJECTED), name="rejected")
