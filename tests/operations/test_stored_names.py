"""The stored names that the fixtures happen not to hold. What is expected here may never change."""

import pickletools
from collections import namedtuple
from enum import Enum, IntEnum

import pytest

from flowlet import Change, ErrorInfo, EventTime, Failure, Flow, Row, Timer, WindowResult, agg, windows
from flowlet.connectors.memory import IterableSource
from flowlet.state import codec

Spot = namedtuple("Spot", "x y")
Colour = Enum("Colour", "RED")
Level = IntEnum("Level", "LOW")


def texts_in(value):
    return [text for _, text, _ in pickletools.genops(codec.dumps(value)) if isinstance(text, str)]


@pytest.mark.parametrize(
    "record",
    [
        Change("k", 1, 2),
        Row("k", 1),
        WindowResult("k", 1, 0, 10),
        Failure("step", Timer("k", 5, "event", None), ErrorInfo("OSError", "down", "")),
    ],
)
def test_flowlets_own_records_are_stored_under_their_public_names(record):
    assert {text for text in texts_in(record) if text.startswith("flowlet")} - {"flowlet.state.classes"} == {"flowlet"}
    assert codec.decode(codec.dumps(record), "step") == record


@pytest.mark.parametrize(
    ("value", "function", "arguments"),
    [
        (Spot(1, 2), "named_tuple", "Spot\n(Vx\nVy\nt(I1\nI2\nt"),
        (Colour.RED, "enum_by_name", "Colour\nVRED\n"),
        (Level.LOW, "enum_by_value", "Level\nI1\n(VLOW\nI1\nd"),
    ],
)
def test_the_functions_that_stored_pickles_call_keep_their_places_and_arguments(value, function, arguments):
    loaded = codec.decode(f"cflowlet.state.classes\n{function}\n(c{__name__}\n{arguments}tR.".encode(), "step")
    assert (type(loaded), loaded) == (type(value), value)
    assert texts_in(value)[:2] == ["flowlet.state.classes", function]


def test_definitions_keep_their_words_for_what_has_no_public_class():
    keyed = Flow("test").source(IterableSource([]), time=EventTime(1, unit="s")).key_by(0)
    sliding = keyed.window(windows.Sliding(8, 2))
    steps = [sliding.aggregate(agg.Collect()), sliding.aggregate(agg.Count()), sliding.reduce(max)]
    assert [(step._tap.node.definition["aggregator"], step._tap.node.definition["slices"]) for step in steps] == [
        ("Collect", "Queues"),
        ("Count", "RunningTotal"),
        ("reduce", "TwoStacks"),
    ]
