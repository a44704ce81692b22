"""The steps behind `distinct`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flowlet.core.errors import FlowError, brief
from flowlet.core.selectors import Field, Selector
from flowlet.core.times import Duration, to_ms
from flowlet.operators.distinct import Distinct, KeyByValue
from flowlet.operators.outputs import MAIN
from flowlet.plan.graph import Graph, Node, Tap

from .schemas import reading
from .steps import StepOptions, keeps_keyed_state, new_step


def add_distinct(
    graph: Graph,
    tap: Tap,
    timed: bool,
    fn: Callable[[Any], object] | Field | None,
    within: Duration,
    options: StepOptions,
) -> Node:
    with new_step(graph, "distinct", [tap], options) as node:
        selector = Selector((lambda record: record) if fn is None else fn, "distinct")
        if (within_ms := to_ms(within, "within")) < 1:
            raise FlowError(f"within must be at least 1 ms, not {brief(within)}: a plain number counts seconds")
        node.build = partial(Distinct, selector=selector if tap.keyed else None, within_ms=within_ms, timed=timed)
        # `within` may change, since state holds the times of records and not their deadlines.
        node.definition = {"of": selector.definition, "per_key": tap.keyed, "time": "event" if timed else "processing"}
        node.options = {"fn": fn, "within": within}
        node.uses_watermarks, node.columnar = timed, reading(selector, "it")
    if not tap.keyed:
        # Equal values must meet in one subtask. All that can fail happens on the way there.
        with new_step(graph, "key_by", [tap], {"name": f"{node.name} values", "on_error": node.on_error}) as keying:
            keying.build = partial(KeyByValue, selector=selector, step=node.name)
            keying.columnar, keying.named = node.columnar, node.named
        node.inputs, node.on_error = [Tap(keying, MAIN, "key")], "fail"
    keeps_keyed_state(node)
    return node
