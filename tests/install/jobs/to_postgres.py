from flowlet import Flow
from flowlet.connectors.memory import IterableSource
from flowlet.connectors.sql import PostgresSink


def flow(dsn: str):
    flow = Flow("postgres")
    flow.source(IterableSource([{"n": 1}, {"n": 2}])).sink(PostgresSink(dsn, "t"), name="out")
    return flow
