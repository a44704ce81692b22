"""Users' counters, gauges, histograms and meters."""

from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import pytest

from flowlet import Flow, FlowError, Job
from flowlet.connectors.memory import IterableSource, ListSink

from .parts import ByHand, endless, numbers


async def test_a_function_updates_metrics_by_label():
    flow = Flow("shop")
    orders = flow.counter("orders", labels=["country", "value"])
    last, sizes = flow.gauge("last"), flow.histogram("sizes", buckets=[1, 10])

    def note(order):
        orders.inc(value=order[1] > 1, country=order[0])
        last.set(order[1])
        sizes.observe(order[1])

    flow.source(IterableSource([("de", 1), ("fr", 10), ("fr", 11)])).map(note).sink(ListSink())
    async with Job(flow) as job:
        await job.wait()
    last.add(-1)
    assert [(each.name, each.labels, each.value, each.buckets) for each in job.metrics().user] == [
        ("orders", {"country": "de", "value": "False"}, 1, ()),
        ("orders", {"country": "fr", "value": "True"}, 2, ()),
        ("last", {}, 10, ()),
        ("sizes", {}, 22, ((1, 1), (10, 2), (inf, 3))),
    ]
    assert orders.value(country="fr", value=True) == 2


async def test_a_meter_gives_its_rate_over_the_last_minute():
    clock, (flow, _) = ByHand(), endless()
    meter, seen = flow.meter("hits"), {}
    async with clock.job(flow) as job:
        for clock.seconds in range(1, 121):
            meter.mark(10 if clock.seconds <= 60 else 2)
            seen[clock.seconds] = job.metrics().user[0].rate
    assert (seen[30], seen[90], seen[120], meter.value()) == (10, 6, 2, 720)


def test_threads_lose_no_update():
    counter = Flow("threads").counter("calls", labels=["kind"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [counter.inc(kind=number % 3) for number in range(3000)], range(4)))
    assert [counter.value(kind=kind) for kind in range(3)] == [4000] * 3


@pytest.mark.parametrize(("kind", "update"), [("counter", "inc"), ("histogram", "observe")])
def test_too_many_label_values_count_as_other_and_warn_once(kind, update, caplog):
    flow = numbers()
    instrument = getattr(flow, kind)("visits", labels=["user"])
    for user in [*range(1500), 0]:
        getattr(instrument, update)(1, user=user)
    assert len(Job(flow).metrics().user) == 1001
    assert (instrument.value(user="(other)"), instrument.value(user=0)) == (500, 2)
    assert [(record.job, "'visits' has 1000 sets" in record.message) for record in caplog.records] == [
        ("numbers", True)
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda flow: flow.counter("Orders|x"), "start with a letter"),
        (lambda flow: flow.counter("orders\n"), "start with a letter"),
        (lambda flow: flow.counter("orders", labels="country"), r"labels=\['country'\]"),
        (lambda flow: flow.counter("orders", labels=["job_name"]), "choose another name"),
        (lambda flow: flow.counter("orders", labels=["a", "a"]), "choose another name"),
        (lambda flow: flow.counter("orders", ["country"]), "help must be a string"),
        (lambda flow: [flow.counter("orders"), flow.gauge("orders")], "clashes"),
        (lambda flow: [flow.counter("orders_total"), flow.counter("orders")], "clashes"),
        (lambda flow: [flow.histogram("size"), flow.gauge("size_count")], "clashes"),
        (lambda flow: flow.histogram("size", buckets=[2, 1]), "must rise"),
        (lambda flow: flow.histogram("size", buckets=range(10**9)), "1 to 50"),
        (lambda flow: flow.counter("orders").inc(-1), "not negative"),
        (lambda flow: flow.gauge("level").set(nan), "finite number"),
        (lambda flow: flow.gauge("level").set("3"), "finite number"),
        (lambda flow: flow.counter("orders", labels=["a"]).inc(b=1), r"labels \['a'\], not \['b'\]"),
        (lambda flow: flow.counter("orders", labels=["a"]).inc(), r"labels \['a'\], not \[\]"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake(Flow("mistakes"))
