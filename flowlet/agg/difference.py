"""How an aggregator differs from the one whose accumulators are stored."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from flowlet.core.errors import brief
from flowlet.core.selectors import ANY_FUNCTION

from .base import Aggregator
from .fields import Fields
from .reduce import Reduce

Definition = dict[str, Any]
Convert = Callable[[Any], Any]

# What aggregators put into a step's definition.
DEFINITION_KEYS = ("aggregator", "of", "k")
_NONE_WHEN_EMPTY = ("Sum", "Min", "Max", "First", "Last")


class Difference(NamedTuple):
    what: Literal["gained", "lost", "replaced", "renamed"]
    # The names of the Fields' parts that lead to it. It is empty for the aggregator as a whole.
    path: tuple[str, ...]
    # Why a part that was gained cannot start empty.
    problem: str | None = None


def differences(stored: Definition, aggregator: Aggregator[Any, Any, Any], *path: str) -> Iterator[Difference]:
    if (parts := _parts_in(stored)) is not None and isinstance(aggregator, Fields):
        for name in sorted(parts.keys() | aggregator._fields.keys()):
            if name in parts and name in aggregator._fields:
                yield from differences(parts[name], aggregator._fields[name], *path, name)
            elif name in parts:
                yield Difference("lost", (*path, name))
            else:
                yield Difference("gained", (*path, name), _problem_while_empty(aggregator._fields[name], *path, name))
        return
    before, now = stored["aggregator"], aggregator._definition()
    renamed = before != now["aggregator"]
    same_input = stored.get("of") == now.get("of") or ANY_FUNCTION in (stored.get("of"), now.get("of"))
    if not same_input or stored.get("k") != now.get("k") or (renamed and not _is_alias(before, type(aggregator))):
        yield Difference("replaced", path)
    elif renamed:
        yield Difference("renamed", path)


def _problem_while_empty(part: Aggregator[Any, Any, Any], *path: str) -> str | None:
    """Without a change of aggregator no empty accumulator is ever shown, so a user's `result` need not expect one."""
    try:
        part.result(part.create())
    except Exception as error:
        return (
            f"the new part {'.'.join(path)!r} starts empty, and then its result fails with {brief(error)}. "
            "Make that return None, or another value, for an accumulator without records"
        )
    return None


def _parts_in(stored: Definition) -> dict[str, Definition] | None:
    """In the order of the accumulator's. A class of the user's may be called Fields too."""
    parts = stored.get("of")
    return dict(sorted(parts.items())) if stored["aggregator"] == "Fields" and isinstance(parts, dict) else None


def _is_alias(name: str, cls: type) -> bool:
    """It is looked for where pickle would look for a class that was renamed."""
    return getattr(sys.modules.get(cls.__module__), name, None) is cls


def rearranging(stored: Definition, aggregator: Aggregator[Any, Any, Any]) -> Convert:
    """For an aggregator of which nothing was replaced: each part moves to its new place, and new ones are empty."""
    parts = _parts_in(stored)
    if parts is None or not isinstance(aggregator, Fields):
        return lambda accumulator: accumulator

    def mover(name: str, part: Aggregator[Any, Any, Any]) -> Convert:
        if name not in parts:
            return lambda accumulator: part.create()
        index, inner = list(parts).index(name), rearranging(parts[name], part)
        return lambda accumulator: inner(accumulator[index])

    movers = [mover(name, part) for name, part in aggregator._fields.items()]
    return lambda accumulator: tuple([move(accumulator) for move in movers])


def migrating(stored: Definition, aggregator: Aggregator[Any, Any, Any], fn: Convert) -> Convert:
    """`fn` is spared an accumulator that holds no value, and the tuple around the value of a `reduce`."""
    was_reduce, none_is_empty = stored["aggregator"] == Reduce.STORED_NAME, stored["aggregator"] in _NONE_WHEN_EMPTY

    def convert(accumulator: Any) -> Any:
        if not accumulator if was_reduce else none_is_empty and accumulator is None:
            return aggregator.create()
        converted = fn(accumulator[0] if was_reduce else accumulator)
        return (converted,) if isinstance(aggregator, Reduce) else converted

    return convert


def as_accumulator(aggregator: Aggregator[Any, Any, Any], value: Any) -> Any:
    """Of what a `migrate` has returned. For a Fields that may be a dict, and the parts that it lacks are empty."""
    if not isinstance(aggregator, Fields):
        return value
    parts = aggregator._fields
    if isinstance(value, tuple | list) and len(value) == len(parts):
        value = dict(zip(parts, value))
    if not isinstance(value, dict) or not value.keys() <= parts.keys():
        raise ValueError(
            f"migrate returned {brief(value)} for an agg.Fields with the parts {', '.join(parts)}: "
            "return a tuple of their accumulators in that order, or a dict of some of them by name"
        )
    for name in sorted(parts.keys() - value.keys()):
        if problem := _problem_while_empty(parts[name], name):
            raise ValueError(problem)
    return tuple(
        [as_accumulator(part, value[name]) if name in value else part.create() for name, part in parts.items()]
    )
