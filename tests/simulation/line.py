"""A stream, as the model knows it and as the engine is told to make it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta


@dataclass(eq=False)
class Line:
    """Every record is `(key, time, value)`, and every step's results are the same however its input interleaves."""

    recipe: str
    records: list
    build: Callable
    """Takes a `Life` and the engine's stream for each input, and returns the engine's stream."""
    inputs: tuple = ()
    timed: bool = False
    """Each record's time is its event time, and none is late."""
    ordered: bool = False
    """One key's records come in the order of `records`."""
    failed: list | None = None
    """What the step sends to the flow's dead letters."""


def ms(milliseconds):
    return timedelta(milliseconds=milliseconds)


def mix(*numbers):
    """A value that depends on each of the numbers and on their order. It is never zero."""
    mixed = 0
    for number in numbers:
        mixed = (mixed * 31 + number) % 99_991
    return mixed + 1


def grouped(records, by=lambda record: record[0]):
    groups = defaultdict(list)
    for record in records:
        groups[by(record)].append(record)
    return groups


def total(records):
    return sum(value for _, _, value in records)
