"""Gives a function that makes a flow its arguments, from text. No error quotes a value, since any may be a secret."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import partial
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import click
import msgspec

from flowlet.core.errors import FlowError

VARIABLE_PREFIX = "FLOWLET_SET_"

_FORMS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    datetime: "a time such as 2026-03-01T00:00Z",
    date: "a date such as 2026-03-01",
    timedelta: "seconds, or a duration such as PT5M",
    NoneType: "empty",
}


class BadArguments(FlowError):
    pass


def with_variables(fn: Callable[..., Any], given: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    """Adds what the environment has for the names that are not given."""
    names = {VARIABLE_PREFIX + name.upper(): name for name in inspect.signature(fn).parameters}
    own = {variable: text for variable, text in variables.items() if variable.startswith(VARIABLE_PREFIX)}
    return {names.get(each, each.removeprefix(VARIABLE_PREFIX).lower()): text for each, text in own.items()} | {**given}


def bind(fn: Callable[..., Any], target: str, given: Mapping[str, Any]) -> Callable[[], Any]:
    """Text is converted by its parameter's annotation. Other values stay as they are.

    A union takes the first member that fits, with `str` last, and empty text is None if the union allows that. In JSON
    for a class, a field that the class lacks is ignored. Without an annotation, the type of the default counts.
    """
    signature = inspect.signature(fn)
    named = {n: p for n, p in signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    rest = next((each for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD), None)
    if rest is None and (unknown := [name for name in given if name not in named]):
        takes = f"It takes {', '.join(named) or 'none'}"
        raise BadArguments(f"{target} has no parameter {unknown[0]!r}. {takes}: check --set and {VARIABLE_PREFIX}*")
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in given]:
        flags = " ".join(f"--set {name}=VALUE" for name in missing)
        raise BadArguments(f"{target} needs {', '.join(missing)}: give {flags}, or a Cluster arguments=")
    values = {name: each.default for name, each in named.items() if each.kind is each.POSITIONAL_ONLY} | {**given}
    for name, text in given.items():
        if isinstance(text, str):
            kind = _annotation(fn, target, named.get(name) or rest)
            try:
                values[name] = _convert(text, kind)
            except Exception:  # Whatever the class of the annotation raises.
                raise BadArguments(f"{name} of {target} must be {_form(kind)}") from None
    leading = [values.pop(name) for name, each in named.items() if each.kind is each.POSITIONAL_ONLY]
    return partial(fn, *leading, **values)


def _annotation(fn: Callable[..., Any], target: str, parameter: Parameter | None) -> Any:
    """One at a time, since the others may name what is imported only for a type checker."""
    assert parameter is not None
    if parameter.annotation is parameter.empty:
        return _kind_of(None if parameter.default is parameter.empty else parameter.default)
    inner = inspect.unwrap(getattr(fn, "func", fn))
    names = getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
    try:
        holder = SimpleNamespace(__annotations__={"kind": parameter.annotation})
        return get_type_hints(holder, names, include_extras=True)["kind"]
    except Exception as error:
        raise BadArguments(
            f"the annotation of {parameter.name} in {target} cannot be read: {error}. Import that when the file loads"
        ) from None


def _kind_of(default: Any) -> Any:
    if (kind := type(default)) not in (list, tuple, set, frozenset) or not default:
        return str if default is None else kind
    first, *others = map(_kind_of, default)
    if kind is not tuple:
        return kind[first]
    return kind[first, ...] if all(each == first for each in others) else kind[(first, *others)]


def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """The class or the form of an annotation, and what stands in its brackets."""
    while alias := getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None):  # NewType, and `type`.
        kind = alias
    origin = get_origin(kind) or kind
    return Union if origin is UnionType else origin, get_args(kind)


def _choices(origin: Any, parts: tuple[Any, ...]) -> dict[str, Any]:
    if isinstance(origin, type) and issubclass(origin, Enum):
        return {**origin.__members__} | {str(member.value): member for member in origin}
    return {str(each.value if isinstance(each, Enum) else each): each for each in parts} if origin is Literal else {}


def _is_list(origin: Any) -> bool:
    if not isinstance(origin, type) or issubclass(origin, str | bytes | Mapping) or hasattr(origin, "_fields"):
        return False
    return issubclass(origin, Collection)


def _convert(text: str, kind: Any) -> Any:
    origin, parts = _parts(kind)
    if origin is Annotated:
        return _convert(text, parts[0])
    if origin is Union:
        # Anything is text, so that comes last.
        for member in sorted(parts, key=lambda each: 2 * (each is str) + (each is not NoneType)):
            with suppress(Exception):
                return _convert(text, member)
        raise ValueError
    if choices := _choices(origin, parts):
        return choices[text]
    if origin is NoneType:
        return {"": None}[text]
    if origin in (str, Any, object):
        return text
    if origin is bytes:
        return text.encode()
    if origin is bool:
        return click.BOOL(text or "?")
    if origin in (int, float):  # JSON has no 03 and no .5.
        return origin(text)
    if origin in (datetime, time):
        return origin.fromisoformat(text)
    if origin is timedelta:
        with suppress(ValueError):
            return timedelta(seconds=float(text))
    if _is_list(origin) and not text.startswith(("[", "{")):
        items = [item.strip() for item in text.split(",")] if text else []
        kinds = parts if origin is tuple and parts and ... not in parts else [parts[0] if parts else str] * len(items)
        converted = [_convert(item, each) for item, each in zip(items, kinds, strict=True)]
        if inspect.isabstract(origin):
            origin = set if issubclass(origin, Set) else list
        return origin(converted)
    if text.startswith(("[", "{")):
        with suppress(msgspec.DecodeError):  # A path may begin like that too.
            return msgspec.json.decode(text, type=kind, strict=False, dec_hook=_construct)
    return msgspec.convert(text, kind, strict=False, dec_hook=_construct)


def _construct(kind: type, value: Any) -> Any:
    """For a class that msgspec does not know, such as Path."""
    return kind(value)


def _form(kind: Any) -> str:
    origin, parts = _parts(kind)
    if origin is Annotated:
        return _form(parts[0])
    if origin is Union:
        return " or ".join(map(_form, parts))
    if choices := _choices(origin, parts):
        return f"one of {', '.join(choices)}"
    if _is_list(origin):
        each = dict.fromkeys(_form(part) for part in parts if part is not ...) or ["text"]
        return f"values with commas between them ({'; '.join(each)}), or a JSON array"
    as_json = origin in (dict, Mapping) or hasattr(origin, "__match_args__")  # As dataclasses and Structs have.
    return _FORMS.get(origin) or f"a valid {getattr(origin, '__name__', origin)}{', as JSON' * as_json}"
