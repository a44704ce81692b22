"""Checks of the arguments that several connectors take, and the engine's readers of times."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, Literal, get_args

from flowlet import FlowError
from flowlet.core import options
from flowlet.core.errors import MissingExtra as MissingExtra
from flowlet.core.extras import needs_extra as needs_extra
from flowlet.core.extras import require_extra as require_extra
from flowlet.core.frame import Frame as Frame
from flowlet.core.frames import refuse_frame as refuse_frame
from flowlet.core.options import is_url as is_url
from flowlet.core.options import local_path as local_path
from flowlet.core.options import require_count as require_count
from flowlet.core.options import require_url as require_url
from flowlet.core.records import alternatives as alternatives
from flowlet.core.records import field_names as field_names
from flowlet.core.records import is_pydantic as is_pydantic
from flowlet.core.records import is_typed_dict as is_typed_dict
from flowlet.core.records import no_such_field as no_such_field
from flowlet.core.records import require_record_class as require_record_class
from flowlet.core.time_text import parse_date as parse_date
from flowlet.core.time_text import parse_datetime as parse_datetime
from flowlet.core.time_text import parse_time as parse_time
from flowlet.core.times import epoch_ms as epoch_ms
from flowlet.core.times import spell_ms as spell_ms
from flowlet.core.times import to_seconds as to_seconds

Guarantee = Literal["exactly_once", "at_least_once"]

# A client's options have None, numbers and False among their choices.
require_choice = partial(options.require_choice, kind=object)


def require_text(value: object, what: str, wanted: str, fits: Callable[[str], object] = bool) -> str:
    """By default any text fits that is not empty. The error shows the value, so this is not for secrets."""
    if not isinstance(value, str) or not fits(value):
        raise FlowError(f"{what} must be {wanted}, not {value!r}")
    return value


def require_option(name: object, what: str, known: Collection[str], wanted: str = "an option") -> None:
    if name not in known:
        similar = difflib.get_close_matches(str(name), known, 1)
        raise FlowError(f"{what} is not {wanted}" + "".join(f": did you mean {each!r}?" for each in similar))


def require_topics(topics: object, what: str, wanted: str, fits: Callable[[str], object]) -> list[str]:
    """One name or several, as a list that has each once."""
    names: list[Any] = [topics] if isinstance(topics, str | bytes) or not isinstance(topics, Iterable) else [*topics]
    if not names:
        raise FlowError(f"{what} needs at least one topic")
    for name in names:
        if not isinstance(name, str) or not fits(name):
            raise FlowError(f"{what}: {name!r} is not {wanted}")
    return list(dict.fromkeys(names))


def require_guarantee(guarantee: object, take_over: object, sink: str) -> None:
    require_choice(guarantee, f"{sink}'s guarantee", get_args(Guarantee))
    if not isinstance(take_over, bool | str):
        raise FlowError(f"{sink}'s take_over must be the marker that an error names, or True, not {take_over!r}")


def require_function(fn: object, what: str) -> None:
    """It takes more than a step does: also an async generator function, or an object whose `__call__` is async."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise FlowError(f"{what} needs a plain function, not {fn!r}")


def name_of(fn: object) -> str:
    """A function as a setting. Its repr would show an address, or whatever a `partial` holds."""
    return getattr(fn, "__name__", type(fn).__name__)
