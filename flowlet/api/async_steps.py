"""The options of `map_async` and `for_each`, and their checks."""

import inspect
from collections.abc import Callable
from typing import Any

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_count
from flowlet.core.retry import Retry, require_retry
from flowlet.core.times import Duration, to_seconds
from flowlet.operators.asynchronous.caller import Caller
from flowlet.operators.asynchronous.map_async import Overlap
from flowlet.plan.graph import Node


def checked_caller(node: Node, fn: Callable[[Any], Any], timeout: Duration | None, retry: Retry | None) -> Caller:
    if not callable(fn):
        raise FlowError(f"{node.kind} needs a function, not {brief(fn)}")
    if inspect.isasyncgenfunction(fn) or inspect.isgeneratorfunction(fn):
        raise FlowError(f"{node.kind} cannot take a generator: return a list from map_async, and flat_map it")
    seconds = None if timeout is None else to_seconds(timeout, "timeout")
    if seconds == 0:
        raise FlowError("timeout must be more than 0: for no timeout, leave it out")
    return Caller(fn, seconds, require_retry(retry), takes_plain=node.kind == "for_each")


def checked_overlap(node: Node, concurrency: int, per_key: int | None, ordered: bool) -> Overlap:
    if node.inputs[0].keyed:
        per_key = 1 if per_key is None else require_count(per_key, "per_key")
    elif per_key is not None:
        raise FlowError("per_key needs a keyed stream: call key_by first")
    if not isinstance(ordered, bool):
        raise FlowError(f"ordered must be True or False, not {brief(ordered)}")
    return Overlap(require_count(concurrency, "concurrency"), per_key, ordered)
