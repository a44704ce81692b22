"""Describes the public surface as `{name: description}`, in the sections of signatures.txt.

It starts from exported names and from what calls return, and names no module or private class: those may move.
"""

import asyncio
import dataclasses
import enum
import inspect
import re
import sys
import types
import typing
from functools import cached_property, partial
from importlib import import_module
from inspect import Parameter

import click
import httpx

from flowlet import Flow, IngestionTime, Job, SideOutput, StepError, agg, windows
from flowlet.cli import main
from flowlet.connectors.app import Feed
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.metrics import Prometheus
from flowlet.web import dashboard
from tests.test_exports import EXPORTS

# Only the engine makes these, so their constructors are free to change.
NOT_MADE_BY_USERS = {
    *("Client", "ClientInbox", "ClientTable", "AsyncClient", "AsyncClientInbox"),
    *("Stream", "KeyedStream", "WindowedStream", "Table", "TableView", "Resource", "Subscription", "StepError"),
    *("Counter", "Gauge", "Histogram", "Meter", "JobMetrics", "Report", "Reading", "CheckpointInfo", "Finding"),
}
SPECIAL = re.compile(r"__(a?enter|a?exit|a?iter|a?next|call|len|contains|(get|set|del)item)__")


class Text(str):
    __repr__ = str.__str__


def shown(value):
    """As an expression that is the same in every run."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__qualname__
    if is_exported(type(value)):
        return f"{type(value).__name__}({', '.join(map(shown, vars(value).values()))})"
    return "..." if "<" in repr(value) else repr(value)


def unpacked(hint):
    """The TypedDict in `Unpack[...]`. A quoted one is imported only for type checkers, so any module may have it."""
    if isinstance(hint, str) and (match := re.fullmatch(r"Unpack\[(\w+)\]", hint)):
        spaces = (vars(module) for name, module in sys.modules.items() if name.startswith("flowlet."))
        return next(space[match[1]] for space in spaces if match[1] in space)
    return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Unpack else None


def parameters(function):
    """The keys of a TypedDict in `**options` stand as keywords with the default `...`."""
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD and (options := unpacked(each.annotation)):
            for key in sorted(options.__required_keys__ | options.__optional_keys__):
                default = each.empty if key in options.__required_keys__ else Text("...")
                yield Parameter(key, each.KEYWORD_ONLY, default=default)
        elif each.name != "self" and not each.name.startswith("_"):
            default = each.default if each.default is each.empty else Text(shown(each.default))
            yield Parameter(each.name, each.kind, default=default)


def call(function):
    abstract, awaited = getattr(function, "__isabstractmethod__", False), inspect.iscoroutinefunction(function)
    return f"{'abstract ' * abstract}{'async ' * awaited}def{inspect.Signature(list(parameters(function)))}"


def is_ours(cls):
    return cls.__module__.split(".")[0] == "flowlet"


def is_exported(cls):
    return is_ours(cls) and any(
        cls.__name__ in names and getattr(import_module(module), cls.__name__) is cls
        for module, names in EXPORTS.items()
    )


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return {field.name: "field" for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    return {name: f"field {place}" for place, name in enumerate(getattr(cls, "_fields", ()))}


def unexported_in(hint):
    """The classes that users reach only through a field of this type."""
    if inspect.isclass(hint) and is_ours(hint) and not is_exported(hint):
        yield hint
    for part in typing.get_args(hint):
        yield from unexported_in(part)


def members(name, cls):
    for base in cls.__mro__[1:-1]:
        if is_exported(base) or base.__module__ == "builtins":
            yield f"{name} < {base.__name__}", "base"
    if issubclass(cls, enum.Enum):
        yield from ((f"{name}.{key}", f"member = {each.value!r}") for key, each in cls.__members__.items())
        return
    own = fields(cls)
    for key, description in own.items():
        yield f"{name}.{key}", description
        for held in unexported_in(typing.get_type_hints(cls)[key]):
            yield from members(f"{name}.{key}", held)
    keys = {key for base in filter(is_ours, cls.__mro__) for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(keys - own.keys()):
        if not key.startswith("_") or SPECIAL.fullmatch(key):
            yield from member(f"{name}.{key}", cls, key)


def member(name, cls, key):
    thing = inspect.getattr_static(cls, key, dataclasses.MISSING)
    if isinstance(thing, property | cached_property):
        yield name, "property"
    elif isinstance(thing, classmethod | staticmethod):
        yield name, f"static {call(getattr(cls, key))}"
    elif inspect.isfunction(thing) and thing.__module__ == "typing":
        # A protocol's method may have nothing but overloads.
        named = types.SimpleNamespace(__module__=cls.__module__, __qualname__=f"{cls.__qualname__}.{key}")
        yield from ((f"{name} #{n}", call(form)) for n, form in enumerate(typing.get_overloads(named), 1))
    elif inspect.isfunction(thing):
        yield name, call(thing)
    elif thing is dataclasses.MISSING or inspect.ismemberdescriptor(thing):
        yield name, "attribute"
    else:
        yield name, f"attribute = {shown(thing)}"


def constructor(cls):
    if cls.__name__ in NOT_MADE_BY_USERS or issubclass(cls, enum.Enum) or typing.Protocol in cls.__bases__:
        return "class"
    if hasattr(cls, "_fields"):
        return f"class{inspect.Signature(list(parameters(cls)))}"
    if inspect.isfunction(cls.__init__):
        return f"class{inspect.Signature(list(parameters(cls.__init__)))}"
    return "class" if issubclass(cls, BaseException) else "class()"


def small_job():
    flow = Flow("pinned")
    flow.source(IterableSource([])).sink(ListSink())
    return Job(flow)


def instance_attributes(name, cls):
    """Those that users are told of are set in `__init__`, so only an instance shows them."""
    samples = small_job(), ListSink(), SideOutput("side"), Feed().subscribe(), Prometheus(), StepError("a", KeyError())
    for sample in samples:
        if type(sample) is cls:
            yield from ((f"{name}.{key}", "attribute") for key in vars(sample) if not key.startswith("_"))


def exported(module_name):
    module = import_module(module_name)
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield name, constructor(thing)
            yield from instance_attributes(name, thing)
            yield from members(name, thing)
        else:
            yield name, call(thing) if inspect.isfunction(thing) else "module" if inspect.ismodule(thing) else "object"


class Nothing:
    def on_record(self, record, ctx): ...

    def on_other(self, record, ctx): ...

    def on_broadcast(self, record, state): ...


def returned():
    stream = Flow("returned").source(IterableSource([]), time=IngestionTime())
    keyed = stream.key_by(str)
    things = {
        "Stream.connect()": stream.connect(stream.broadcast()),
        "Stream.connect().process()": stream.connect(stream.broadcast()).process(Nothing()),
        "KeyedStream.connect()": keyed.connect(keyed),
        "KeyedStream.connect().process()": keyed.connect(keyed).process(Nothing()),
        "KeyedStream.process()": keyed.process(Nothing()),
        "KeyedStream.join()": keyed.join(keyed, windows.Tumbling(1)),
        "KeyedStream.interval_join()": keyed.interval_join(keyed, lower=0, upper=1),
        "KeyedStream.asof_join()": keyed.asof_join(keyed),
        "KeyedStream.in_time_order()": keyed.in_time_order(),
        "Table.group_by()": keyed.aggregate(agg.Count()).group_by(str),
    }
    for name, thing in things.items():
        yield from members(name, type(thing))


def commands(command=main, name="flowlet", parent=None):
    context = click.Context(command, parent, **command.context_settings)
    yield name, "command"
    place = 0
    for each in command.get_params(context):
        info = each.to_info_dict()
        if isinstance(each, click.Argument):
            place += 1
            kind, spellings = "argument", [f"<{place}>"]
        else:
            kind, spellings = "flag" if each.is_flag else "option", [*each.opts, *each.secondary_opts]
        traits = [kind, "required" * each.required, "repeatable" * (each.multiple or each.nargs == -1)]
        traits += [f"{key}={info[key]!r}" for key in ("default", "envvar") if info[key] is not None]
        for spelling in spellings:
            yield f"{name} {spelling}", " ".join(filter(None, traits))
            yield from ((f"{name} {spelling} {choice}", "choice") for choice in info["type"].get("choices", ()))
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from commands(subcommand, f"{name} {word}", context)


async def body_fields(app, path):
    """An action lists its fields when it refuses another. This job has not started, so none that has fields acts."""
    options = {"base_url": "http://localhost", "headers": {"Authorization": "Bearer let-me-in"}}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as client:
        post = partial(client.post, path.format(job="pinned"))
        refusal = (await post(json={"?": 0})).json()["error"]
        assert "it takes " in refusal, f"POST {path} no longer lists its fields in this way: {refusal}"
        return [
            (f"POST {path} {field} as {type(value).__name__}", "field")
            for field in re.split(r", | and ", refusal.partition("it takes ")[2])
            for value in (True, 1, 1.5, "text")
            if field != "none" and (await post(json={field: value})).status_code != 400
        ]


def routes():
    app = dashboard(small_job(), token="let-me-in")
    for route in app.routes:
        if not hasattr(route, "methods"):
            yield route.path, "mount"
            continue
        yield from ((f"{method} {route.path}", "route") for method in sorted(route.methods))
        if "POST" in route.methods:
            yield from asyncio.run(body_fields(app, route.path))


SECTIONS = {name: partial(exported, name) for name in sorted(EXPORTS)}
SECTIONS |= {"returned": returned, "command line": commands, "dashboard": routes}
