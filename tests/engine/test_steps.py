from collections import Counter, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest

from flowlet import Flow, StepError
from flowlet.connectors.memory import IterableSource

from .flows import collect, own_time, start, through

Row = namedtuple("Row", "page views")


def running_total(total, number):
    total = (total or 0) + number
    return total, total


@pytest.mark.parametrize("time", [None, own_time()], ids=["untimed", "timed"])
@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"capacity": 1}, {"chaining": False}], ids=str)
async def test_stateless_steps_keep_the_order(options, time):
    def build(stream):
        repeated = stream.map(lambda n: n + 1).filter(lambda n: n % 2).flat_map(lambda n: (n for _ in range(n % 3)))
        return repeated.map_batch(lambda numbers: [-n for n in numbers])

    assert await through(range(60), build, time, **options) == [-n for n in range(1, 61, 2) for _ in range(n % 3)]


async def test_none_and_other_false_values_are_records():
    records = [None, 0, "", [], False]
    assert await through(records, lambda s: s.map(lambda r: r).flat_map(lambda r: [r])) == records


async def test_batches_grow_to_batch_size_and_no_further():
    sizes = await through(range(3000), lambda s: s.map_batch(lambda b: [len(b)] * len(b)), batch_size=16)
    assert max(sizes) == 16


async def test_map_batch_may_change_its_list_without_harm_to_another_branch():
    flow, stream = start(range(100))
    collect(stream.map_batch(lambda batch: [batch.pop() for _ in range(len(batch))]))
    other = collect(stream.map(lambda n: n))
    await flow.run()
    assert other == list(range(100))


async def test_map_batch_must_return_one_result_for_each_record():
    with pytest.raises(StepError, match="returned 0 results for 1 records"):
        await through([1], lambda s: s.map_batch(lambda batch: []))


async def test_stateful_map_keeps_state_for_each_key():
    out = await through(range(6), lambda s: s.key_by(lambda n: n % 2).stateful_map(running_total))
    assert out == [0, 1, 2, 4, 6, 9]


async def test_only_none_clears_state():
    out = await through([0, 5, None, 7], lambda s: s.key_by(lambda n: "k").stateful_map(lambda old, new: (new, old)))
    assert out == [None, 0, 5, None]


@pytest.mark.parametrize("result", [None, 1, (1,), (1, 2, 3)])
async def test_stateful_map_explains_a_result_that_is_not_a_pair(result):
    with pytest.raises(StepError, match=r"must return \(new state, output\)"):
        await through([1], lambda s: s.key_by(lambda n: n).stateful_map(lambda state, n: result))


@pytest.mark.parametrize("chaining", [True, False])
async def test_records_keep_their_key_through_other_steps(chaining):
    def build(stream):
        ones = stream.key_by(lambda n: n % 2).filter(lambda n: n < 4).map(lambda n: 1).flat_map(lambda n: [n, n])
        return ones.map_batch(list).split(lambda n: "all", ["all"])["all"].stateful_map(running_total)

    assert await through(range(9), build, chaining=chaining) == [1, 2, 1, 2, 3, 4, 3, 4]


async def test_a_union_has_every_record_and_the_order_of_each_input():
    flow, left = start(range(500))
    right, empty = flow.source(IterableSource(range(-500, 0))), flow.source(IterableSource([]))
    out = collect(left.union(right, empty))
    await flow.run(batch_size=8)
    assert [n for n in out if n >= 0] == list(range(500))
    assert [n for n in out if n < 0] == list(range(-500, 0))


async def test_a_stream_in_union_with_itself_comes_twice():
    assert Counter(await through(range(50), lambda s: s.union(s))) == dict.fromkeys(range(50), 2)


async def test_split_sends_each_record_to_one_branch_and_drops_unused_branches():
    flow, stream = start(range(30))
    branches = stream.split(lambda n: n % 3, range(3))
    zeros, ones = collect(branches[0]), collect(branches[1].map(lambda n: n))
    await flow.run()
    assert (zeros, ones) == (list(range(0, 30, 3)), list(range(1, 30, 3)))


async def test_split_names_its_branches_when_a_record_fits_none():
    with pytest.raises(StepError, match=r"'c' is not one of split's names, \['a', 'b'\]"):
        await through("ac", lambda s: s.split(lambda c: c, ["a", "b"])["a"])


async def test_a_flow_runs_again_from_the_start():
    flow = Flow("test")
    out = collect(flow.source(IterableSource([1, 2])).key_by(lambda n: 0).stateful_map(running_total))
    await flow.run()
    await flow.run()
    assert out == [1, 3, 1, 3]


@pytest.mark.parametrize(
    ("field", "kinds"),
    [
        ("page", [{"page": "a"}]),
        ("page", [MappingProxyType({"page": "a"})]),
        ("page", [Row("a", 1)]),
        ("page", [{"page": "a"}, SimpleNamespace(page="a"), Row("a", 1), MappingProxyType({"page": "a"})]),
        ("items", [SimpleNamespace(items="a"), {"items": "a"}]),
        ("total", [SimpleNamespace(total="a"), Counter(total="a")]),
        ("x.y", [{"x.y": "a"}, SimpleNamespace(**{"x.y": "a"})]),
        (0, [("a", 1), ["a"], Row("a", 1), {0: "a"}, "abc"]),
        (-1, [(1, "a")]),
    ],
)
async def test_a_field_reads_a_mappings_item_or_an_objects_attribute(field, kinds):
    for records in (kinds * 20, kinds[::-1] * 20):
        assert await through(records, lambda s: s.map(field)) == ["a"] * len(records)


async def test_filter_flat_map_and_split_take_fields():
    records = [{"ok": ok, "to": to, "tags": [ok, to]} for ok in (0, 1) for to in "ab"]
    assert await through(records, lambda s: s.filter("ok").split("to", ["a", "b"])["b"].flat_map("tags")) == [1, "b"]
