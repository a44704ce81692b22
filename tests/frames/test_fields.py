"""A field that a stream's type does not have is refused as the flow is built."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import msgspec
import pydantic
import pytest

from flowlet import EventTime, Flow, FlowError, agg, field, windows
from flowlet.connectors.memory import IterableSource


class User(msgspec.Struct):
    name: str


def kinds():
    for base in (msgspec.Struct, pydantic.BaseModel, object):

        class Bid(base):
            if base is pydantic.BaseModel:
                model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)
            price: int
            user: User | None

            @property
            def euros(self):
                return self.price

        yield dataclass(Bid) if base is object else Bid
    yield NamedTuple("Bid", [("price", int), ("user", User | None)])
    yield TypedDict("Bid", {"price": int, "user": User | None})


def stream_of(kind, time="price"):
    source = IterableSource([])
    source.chunk_record_type = kind
    return Flow("test").source(source, time=EventTime(time, unit="s"))


USES = [
    lambda bids, name: bids.map(name),
    lambda bids, name: bids.filter(bool).rebalance().key_by(name),
    lambda bids, name: bids.split(bool, [True])[True].union(bids).filter(name),
    lambda bids, name: bids.assign_time(EventTime(name)),
    lambda bids, name: bids.key_by(repr).aggregate(agg.Fields(n=agg.Count(), top=agg.TopK(1, by=name))),
    lambda bids, name: bids.window(windows.Session(1)).aggregate(agg.Sum(name)),
    lambda bids, name: bids.window(windows.Tumbling(1)).late.flat_map(name),
]


@pytest.mark.parametrize("kind", list(kinds()))
def test_each_kind_of_class_and_each_step(kind):
    for use in USES:
        use(stream_of(kind), "price")
        use(stream_of(kind), field("user", "name"))
        with pytest.raises(FlowError, match=r"step '.*': 'prise' is not a field of Bid: did you mean 'price'\?"):
            use(stream_of(kind), "prise")
        with pytest.raises(FlowError, match="'id' is not a field of User: its fields are 'name'"):
            use(stream_of(kind), field("user", "id"))
    with pytest.raises(FlowError, match="'ts' is not a field of Bid"):
        stream_of(kind, time="ts")


def test_what_a_record_may_have_is_let_through():
    struct, model, plain, named, _ = kinds()
    for kind in (struct, model, plain):
        stream_of(kind).map("euros")
    stream_of(named).map(-2)
    stream_of(struct).map(repr).map("anything")
    with pytest.raises(FlowError, match="2 is not a field of Bid"):
        stream_of(named).map(2)
