"""Writes docs/reference/api.md from the public names and their docstrings: python -m tests.reference"""

import dataclasses
import enum
import inspect
import types
import typing
from importlib import import_module
from pathlib import Path

from flowlet.api.connected import ConnectedStreams, ProcessedStream
from flowlet.api.joins import JoinedStream
from flowlet.api.table import GroupedTable
from tests.test_exports import EXPORTS

PAGE = Path(__file__).parent.parent / "docs/reference/api.md"
INTRODUCTION = """\
# API reference

Every public name, with the first paragraph of its docstring. `help(name)` has the rest, such as rare options and
cases. Anything else is private. A duration is a `timedelta` or a number of seconds,
a name that ends in `_ms` holds epoch milliseconds, and a path is a `str` or a `Path`. A step's `**options` are
[`name`, `on_error`, `parallelism` and `chain`](../guides/streams.md).
"""


def summary(thing):
    """Its own docstring, and not one that was inherited or made up by `dataclass`."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    if not text or text.startswith(f"{getattr(thing, '__name__', '')}("):
        return ""
    return " ".join(text.strip().split("\n\n")[0].split())


class _Shown(str):
    __repr__ = str.__str__


def bare(parameter):
    default = parameter.default
    if default is not parameter.empty and callable(default):
        default = _Shown(default.__qualname__)
    elif " at 0x" in repr(default):
        default = _Shown("...")
    return parameter.replace(annotation=parameter.empty, default=default)


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    parameters = [bare(each) for each in parameters if each.name != "self" and not each.name.startswith("_")]
    return f"{'await ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(parameters)}"


def is_ours(cls):
    return cls.__module__.startswith("flowlet")


def members(cls, public):
    """What it has from private bases too. A public base has a row of its own."""
    inherited = {name for base in cls.__mro__[1:] if base in public for name in dir(base)}
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        found |= {name: member for name, member in vars(base).items() if not name.startswith("_")}
    for name, member in found.items():
        if name in inherited:
            continue
        if isinstance(member, property):
            yield f".{name}", summary(member)
        elif inspect.isfunction(member):
            # A protocol's method may have nothing but overloads.
            named = types.SimpleNamespace(__module__=cls.__module__, __qualname__=f"{cls.__qualname__}.{name}")
            forms = typing.get_overloads(named) if member.__module__ == "typing" else [member]
            yield "`, `".join(call(f".{name}", form) for form in forms), summary(forms[-1])


def heading(name, cls):
    if issubclass(cls, enum.Enum):
        return f"{name}: {', '.join(cls)}"
    made = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    initialised = any("__init__" in vars(base) for base in cls.__mro__ if is_ours(base))
    if typing.Protocol in cls.__bases__ or not (made or initialised) or name in NOT_MADE_BY_USERS:
        return name
    return call(name, cls)


NOT_MADE_BY_USERS = {
    *("Stream", "KeyedStream", "WindowedStream", "Table", "TableView", "Resource", "Subscription", "StepError"),
    *("Counter", "Gauge", "Histogram", "Meter"),
}


def rows(module, public):
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield f"**`{heading(name, thing)}`**", summary(thing)
            yield from ((f"`{member}`", text) for member, text in members(thing, public))
        elif not inspect.ismodule(thing):
            yield f"**`{call(name, thing) if inspect.isfunction(thing) else name}`**", summary(thing)


RETURNED = {"connect": ConnectedStreams, "process": ProcessedStream, "join": JoinedStream, "group_by": GroupedTable}


def returned_rows(public):
    for method, cls in RETURNED.items():
        yield f"**`.{method}(...)`**", summary(cls)
        yield from ((f"`{member}`", text) for member, text in members(cls, public))


def page():
    modules = [import_module(name) for name in sorted(EXPORTS, key=lambda name: ("connectors" in name, name))]
    things = [getattr(module, name) for module in modules for name in module.__all__]
    public = {thing for thing in things if inspect.isclass(thing)}
    lines = [INTRODUCTION]
    sections = [(module.__name__, rows(module, public)) for module in modules]
    sections.insert(1, ("What other steps return", returned_rows(public)))
    for title, section in sections:
        lines.append(f"## {title}\n")
        lines += [f"{'' if name.startswith('**') else '  '}- {name} {text}".rstrip() for name, text in section]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
