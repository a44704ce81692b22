"""Never run: mypy checks it against the installed wheel, to show that each step knows its element type."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, assert_type

from flowlet import (
    Change,
    EventTime,
    Flow,
    Job,
    KeyedStream,
    ListState,
    ProcessContext,
    Stream,
    Table,
    ValueState,
    WindowResult,
    agg,
    field,
    windows,
)
from flowlet.connectors.files import CsvSource, JsonLinesSource
from flowlet.connectors.kafka import KafkaRecord, KafkaSource
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.pulsar import PulsarRecord, PulsarSource


@dataclass
class Bid:
    user: str
    price: int
    ms: int


def spend(total: int | None, bid: Bid) -> tuple[int, float]:
    return (total or 0) + bid.price, bid.price / 100


def rises(last: int | None, bid: Bid) -> tuple[int, list[int]]:
    return bid.price, [] if last is None else [bid.price - last]


def with_state(bid: Bid, ctx: ProcessContext[str, int]) -> None:
    assert_type(ctx.value("total", type=int).get(), int | None)
    assert_type(ctx.value("prices", ttl=60, type=list[int]).get([0]), list[int])
    assert_type(ctx.list("bids", type=Bid).popleft(), Bid)
    assert_type(ctx.map("prices", type=(str, int)), MutableMapping[str, int])
    ctx.value("total", type=int).set(bid.user)  # type: ignore[arg-type]
    value, items, entries = ctx.value("total"), ctx.list("bids", 60), ctx.map("prices", ttl=60)
    assert_type(value, ValueState[Any])
    assert_type(items, ListState[Any])
    assert_type(entries, MutableMapping[Any, Any])
    annotated: ValueState[int | str] = ctx.value("either")
    annotated.set(bid.user)


async def describe(bid: Bid) -> bytes:
    return bid.user.encode()


flow = Flow("typed")
bids = flow.source(IterableSource([Bid("ann", 1, 0)]), time=EventTime(lambda bid: bid.ms, unit="ms"))
assert_type(bids.filter(lambda bid: bid.price > 0), Stream[Bid])
assert_type(bids.map(lambda bid: bid.price), Stream[int])
assert_type(bids.flat_map(lambda bid: bid.user.split()), Stream[str])
assert_type(bids.map_async(describe), Stream[bytes])
assert_type(bids.map(field("user", 0)), Stream[Any])
assert_type(bids.key_by(field("user", 0)), KeyedStream[Any, Bid])

assert_type(flow.source(JsonLinesSource("in", type=Bid)), Stream[Bid])
assert_type(flow.source(JsonLinesSource("in")), Stream[Any])
assert_type(flow.source(CsvSource("in", type=Bid)), Stream[Bid])
assert_type(flow.source(CsvSource("in")), Stream[dict[str, Any]])
assert_type(flow.source(KafkaSource("host", "in", type=Bid)), Stream[Bid])
assert_type(flow.source(KafkaSource("host", "in", type=Bid, decode=bytes, records=True)), Stream[KafkaRecord[Bid]])
assert_type(flow.source(KafkaSource("host", "in")), Stream[Any])
assert_type(flow.source(PulsarSource("url", "in", subscription="s", type=Bid)), Stream[Bid])
assert_type(flow.source(PulsarSource("url", "in", subscription="s", type=Bid, records=True)), Stream[PulsarRecord[Bid]])

by_user = bids.key_by(lambda bid: bid.user)
assert_type(by_user.stateful_map(spend), KeyedStream[str, float])
assert_type(by_user.window(windows.Tumbling(1)).aggregate(agg.Count()), Stream[WindowResult[str, int]])
assert_type(by_user.window(windows.Tumbling(1)).late, Stream[Bid])
months = by_user.window(windows.Calendar("month", tz=lambda user: "Europe/Paris"))
assert_type(months.aggregate(agg.Count()), Stream[WindowResult[str, int]])
assert_type(
    by_user.asof_join(by_user.map(lambda bid: bid.price)).filter(bool).map(lambda pair: pair[1]), Stream[int | None]
)
assert_type(by_user.stateful_flat_map(rises), KeyedStream[str, int])
assert_type(bids.distinct(within=1), Stream[Bid])
assert_type(by_user.distinct(lambda bid: bid.price, within=1), KeyedStream[str, Bid])
assert_type(by_user.in_time_order().map(lambda bid: bid.price), KeyedStream[str, int])
assert_type(by_user.in_time_order().late, KeyedStream[str, Bid])

assert_type(by_user.aggregate(agg.Quantile(0.99, lambda bid: bid.price)), Table[str, float])
assert_type(by_user.aggregate(agg.ApproxCountDistinct("price")), Table[str, int])
counts = by_user.aggregate(agg.Count())
assert_type(counts, Table[str, int])
assert_type(counts.changes().map(lambda change: change).map(lambda change: change.new), KeyedStream[str, int | None])
counts.changes().sink(ListSink[Change[str, int]]())
# A sink of another type is a mistake, which this comment would be too if mypy did not see it.
bids.sink(ListSink[str]())  # type: ignore[arg-type]


async def look() -> None:
    assert_type(await bids.collect(limit=3), list[Bid])
    assert_type(await Job(flow).table(counts).get("ann"), int | None)
