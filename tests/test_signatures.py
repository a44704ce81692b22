"""A call, a command or a request that works has to work in every later release. signatures.txt pins them."""

import ast
from inspect import Parameter
from pathlib import Path

import pytest

from flowlet.cli import main
from tests.pulsar_client import need_pulsar_client
from tests.signatures import SECTIONS

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def read_pins():
    pins = {}
    for line in Path(__file__).with_name("signatures.txt").read_text().splitlines():
        if line.startswith("["):
            section = pins.setdefault(line[1:-1], {})
        elif line and not line.startswith("#"):
            name, description = line.split(": ", 1)
            section[name] = description
    return pins


PINS = read_pins()


def parse(text):
    """`{name: (kind, default or None)}` in order. No caller writes the name of `*args`, `**kwargs` or before `/`."""
    found = ast.parse(f"def f({text}: ...").body[0].args
    positional = [(place, Parameter.POSITIONAL_ONLY) for place in range(len(found.posonlyargs))]
    positional += [(each.arg, Parameter.POSITIONAL_OR_KEYWORD) for each in found.args]
    keywords = [(each.arg, Parameter.KEYWORD_ONLY) for each in found.kwonlyargs]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    parsed = {name: (kind, node and ast.unparse(node)) for (name, kind), node in zip(positional + keywords, defaults)}
    return parsed | {stars: (stars, "...") for stars, has in (("*", found.vararg), ("**", found.kwarg)) if has}


def compatible(pinned, present):
    """Whether every call that fits the pinned description still means the same."""
    if pinned == "property" and present.startswith("attribute"):  # It reads the same.
        return True
    (head, is_call, old), (present_head, still_is, new) = pinned.partition("("), present.partition("(")
    if not (is_call and still_is and head == present_head and head.endswith(("def", "class"))):
        return pinned == present
    old, new = parse(old), parse(new)
    old_order, new_order = ([name for name, (kind, _) in each.items() if kind in POSITIONAL] for each in (old, new))
    # One more positional parameter would take a value from `*args`.
    if old_order != (new_order if "*" in old else new_order[: len(old_order)]):
        return False
    kept = all(
        name in new and (default is None or new[name][1] == default or (default == "..." and new[name][1]))
        for name, (_, default) in old.items()
    )
    return kept and all(default is not None for name, (_, default) in new.items() if name not in old)


def complaints(section, pinned, present):
    found = []
    for name, description in pinned.items():
        if name not in present:
            found.append(f"This is gone, and users rely on it. Bring it back:\n    {name}: {description}")
        elif not compatible(description, present[name]):
            found.append(f"{name} has changed incompatibly:\n    pinned: {description}\n    now:    {present[name]}")
    if lines := [f"{name}: {description}" for name, description in present.items() if name not in pinned]:
        advice = f"Make it private or, to keep it for ever, add this under [{section}] in tests/signatures.txt:"
        found.append("\n".join([f"Something public is not pinned. {advice}", *lines]))
    return "\n".join(found)


@pytest.mark.parametrize("section", SECTIONS | PINS)
def test_what_is_public_is_pinned_and_what_is_pinned_still_works(section):
    if section.endswith(".pulsar"):
        need_pulsar_client()
    present = dict(SECTIONS[section]()) if section in SECTIONS else {}
    if found := complaints(section, PINS.get(section, {}), present):
        pytest.fail(found, pytrace=False)


STOP = "async def(drain=False, timeout=10, *, name=...)"


@pytest.mark.parametrize(
    "present",
    [
        pytest.param("async def(drain=False, *, name=...)", id="removed parameter"),
        pytest.param("async def(drain=False, timeout=10)", id="removed option"),
        pytest.param("async def(drain=False, timeout=30, *, name=...)", id="changed default"),
        pytest.param("async def(drain, timeout=10, *, name=...)", id="removed default"),
        pytest.param("async def(drain=False, timeout=10, *, name)", id="option now required"),
        pytest.param("async def(timeout=10, drain=False, *, name=...)", id="reordered"),
        pytest.param("async def(drain=False, *, timeout=10, name=...)", id="now only by keyword"),
        pytest.param("async def(drain=False, /, timeout=10, *, name=...)", id="now only by position"),
        pytest.param("async def(drain=False, timeout=10, *, name=..., why)", id="new required parameter"),
        pytest.param("def(drain=False, timeout=10, *, name=...)", id="no longer async"),
        pytest.param("property", id="no longer a method"),
    ],
)
def test_an_incompatible_change_is_caught(present):
    found = complaints("flowlet", {"Job.stop": STOP}, {"Job.stop": present})
    assert found == f"Job.stop has changed incompatibly:\n    pinned: {STOP}\n    now:    {present}"


@pytest.mark.parametrize(
    "present",
    [
        "async def(drain=False, timeout=10, *, why=None, name=...)",
        "async def(drain=False, timeout=10, why=None, *, name=...)",
        "async def(drain=False, timeout=10, name=None)",
    ],
)
def test_compatible_growth_passes(present):
    assert complaints("flowlet", {"Job.stop": STOP}, {"Job.stop": present}) == ""


def test_a_removed_flag_is_caught(monkeypatch):
    run = main.commands["run"]
    monkeypatch.setattr(run, "params", [each for each in run.params if "--drain" not in each.opts])
    found = complaints("command line", PINS["command line"], dict(SECTIONS["command line"]()))
    assert "is gone" in found and "flowlet run --drain: flag" in found


def test_a_new_method_has_to_be_pinned(monkeypatch):
    monkeypatch.setattr("flowlet.Job.pause", lambda self, seconds=1: None, raising=False)
    found = complaints("flowlet", PINS["flowlet"], dict(SECTIONS["flowlet"]()))
    assert "add this under [flowlet] in tests/signatures.txt:" in found and "\nJob.pause: def(seconds=1)" in found
