"""Running totals of the odd and the even numbers. Each names the flowlet that has computed it."""

import flowlet
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource


def add(total, number):
    total = (total or 0) + number
    return total, {"total": total, "by": flowlet.__file__}


def flow(source: str = "in.jsonl", follow: bool = False):
    flow = flowlet.Flow("totals")
    numbers = flow.source(JsonLinesSource(source, follow=follow), name="numbers")
    numbers.key_by(lambda number: number % 2).stateful_map(add).sink(JsonLinesSink("out.jsonl"), name="out")
    return flow
