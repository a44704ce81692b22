"""The Harness notices a Struct that is both emitted and kept as state."""

import msgspec
import pytest

from flowlet import Flow, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness


class Cart(msgspec.Struct):
    items: list[int]


class Sealed(msgspec.Struct, frozen=True):
    items: list[int] | tuple[int, ...]


class Open(Cart, dict=True):
    pass


async def emitted(state, output):
    flow = Flow("aliasing")
    keyed = flow.source(IterableSource([]), name="in").key_by(lambda n: n)
    keyed.stateful_map(lambda _, n: (state, output), name="step").sink(ListSink(), name="out")
    async with Harness(flow) as harness:
        await harness.send("in", 1)
        return harness.take("out")


@pytest.mark.parametrize(
    ("state", "output_of"),
    [
        (Cart([1]), lambda cart: cart),
        (Cart([1]), lambda cart: cart.items),
        (Cart([1]), lambda cart: {"cart": cart}),
        (Cart([1]), msgspec.structs.replace),
        (Sealed([1]), lambda sealed: sealed),
        ([1], Cart),
        ([1], Sealed),
        ([1], Open),
    ],
)
async def test_a_struct_that_shares_with_the_state_is_refused(state, output_of):
    with pytest.raises(StepError, match="Emit a copy"):
        await emitted(state, output_of(state))


async def test_a_copy_and_a_struct_that_cannot_change_may_be_emitted():
    assert await emitted(Cart([1]), Cart([1])) == [Cart([1])]
    assert await emitted(sealed := Sealed((1,)), sealed) == [sealed]
