"""Keeps passwords and tokens out of what people read: settings, errors and the log."""

import logging
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import islice
from pathlib import PurePath
from traceback import format_exception
from types import BuiltinFunctionType, FunctionType, MethodType
from urllib.parse import unquote
from weakref import finalize

from .errors import type_name

MASK = "***"

# A shorter value turns up in ordinary words, where masking it would garble the text and give the value away.
_SHORTEST_KNOWN = 6
_PLAIN_WORD = re.compile("[a-z]{1,10}")
# People choose it as a user's name or key id. Masking it would garble every path and command, and so give it away.
_OWN_NAME = "flowlet"
_DEEPEST = 8
_MOST_ITEMS = 200

_KEYS = r"(?:api|access|account|private|secret)[_.-]?key"
_WORDS = rf"{_KEYS}|pass(?:word|wd|phrase)|pwd|secret|token|credentials?|authorization|cookie"
_SECRET_NAME = re.compile(rf"{_WORDS}|(?:^|[_.-])(?:auth|pass|jaas)(?:$|[_.-])", re.I)
# The lookahead passes over most of a text at a glance.
_NAME = rf"(?=[ackpst][aceioprwu])(?:{_WORDS}|signature|(?<=[?&])(?:sig|key))"
_QUOTED = r"""b?'(?:[^'\\\n]|\\.)*+'|b?"(?:[^"\\\n]|\\.)*+\""""
# A sentence that names an option, as in "give it token=, or ...", has no value there.
_NO_PUNCTUATION = r"(?![,.:)`]++(?:\s|$))"
# In each, the group is the secret.
_SECRET_SHAPES = [
    re.compile(pattern, re.I)
    for pattern in (
        # Up to the last @, since people leave @, / and # in a password unescaped. A port is not a password.
        r"""://[^\s:/'"]{0,256}+:(?!\d{1,5}[/,?'])((?:(?!://)[^\s"])+)@""",
        r"""https?://([^\s:/@'"]++)@""",  # A token in the place of the user.
        rf"{_NAME} ?= ?({_QUOTED}|\{{[^}}\n]{{0,256}}\}}|{_NO_PUNCTUATION}[^\s&;'\"=][^\s&;'\"]*+)",
        rf"""{_NAME}['"]: ?({_QUOTED})""",
        r"(?:authorization: ?(?:basic|bearer) |\bbearer (?=\S{16}))(?!(?-i:TOKEN)\.?(?![\w.~+/=-]))([\w.~+/=-]++)",
    )
]

# By the id of their owner. A plain dict, since any thread may log while another adds to it.
_known: dict[int, set[str]] = {}


class OwnWords(str):
    """Text that holds nothing but flowlet's words and the names of jobs and steps. A secret can only equal one."""


def remember_secrets(owner: object, settings: Mapping[str, object]) -> None:
    """For as long as `owner` lives, the secrets among these settings are masked in any text."""
    found = {secret for secret in _secrets_in(settings) if len(secret) >= _SHORTEST_KNOWN} - {_OWN_NAME}
    if id(owner) not in _known:
        finalize(owner, _known.pop, id(owner), None)
    _known.setdefault(id(owner), set()).update(found)


def mask_text(text: str) -> str:
    if isinstance(text, OwnWords):
        return text
    # `list` copies in one step. Unpacking the view can start the collector midway, whose finalizers change the dict.
    for secret in sorted(set().union(*list(_known.values())), key=len, reverse=True):
        # A password that is a plain word, such as postgres, also begins other words, such as postgresql.
        is_word = _PLAIN_WORD.fullmatch(secret)
        text = re.sub(rf"{secret}(?![a-z])", MASK, text) if is_word else text.replace(secret, MASK)
    for shape in _SECRET_SHAPES:
        text = shape.sub(_without_group, text)
    return text


def mask_settings(value: object, name: str = "", depth: int = 0) -> object:
    """As JSON can hold it. An object is shown by its type alone, since its repr may hold anything."""
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_NAME.search(name):
        return MASK
    match value:
        case int() | float():
            return value if abs(value) < 2**53 else str(value)
        case timedelta():
            return value.total_seconds()
        case str() | PurePath():
            return mask_text(str(value))
        case Mapping() if depth < _DEEPEST:
            items = islice(value.items(), _MOST_ITEMS)
            return {mask_text(str(key)): mask_settings(item, str(key), depth + 1) for key, item in items}
        case (str(key), item) if _SECRET_NAME.search(key):  # A header, as a pair.
            return [key, mask_settings(item, key)]
        case list() | tuple() | set() | frozenset() if depth < _DEEPEST:
            return [mask_settings(item, "", depth + 1) for item in islice(value, _MOST_ITEMS)]
        case FunctionType() | BuiltinFunctionType() | MethodType() | type():
            return value.__qualname__
    return f"<{type_name(value)}>"


def masked_traceback(error: BaseException) -> str | None:
    """None if it holds no secret."""
    traceback = "".join(format_exception(error)).rstrip()
    masked = mask_text(traceback)
    return None if masked == traceback else masked


def mask_log_record(record: logging.LogRecord) -> bool:
    """A filter for a logger. A record without a secret stays as it is."""
    try:
        message = record.getMessage()
    except Exception:  # The handler reports a bad format, and the caller goes on.
        return True
    error = record.exc_info[1] if record.exc_info else None
    if error is not None and (masked := masked_traceback(error)):
        # Handlers format the exception themselves, so they get its text in its place.
        record.msg, record.args, record.exc_info = f"{mask_text(message)}\n{masked}", (), None
    elif (masked := mask_text(message)) != message:
        record.msg, record.args = masked, ()
    return True


def _without_group(match: re.Match[str]) -> str:
    return f"{match.string[match.start() : match.start(1)]}{MASK}{match.string[match.end(1) : match.end()]}"


def _secrets_in(value: object, secret: bool = False, depth: int = 0) -> Iterator[str]:
    match value:
        case bytes() if secret:
            yield value.decode(errors="replace")
        case str() if secret:
            yield from (value, repr(value)[1:-1], value.removeprefix("Bearer "))
        case str():
            for found in (match[1].strip("'\"") for shape in _SECRET_SHAPES for match in shape.finditer(value)):
                yield from (found, unquote(found))
        case Mapping() if depth < _DEEPEST:
            for key, item in islice(value.items(), _MOST_ITEMS):
                yield from _secrets_in(item, secret or bool(_SECRET_NAME.search(str(key))), depth + 1)
        case (str(key), item) if _SECRET_NAME.search(key):
            yield from _secrets_in(item, True, depth + 1)
        case list() | tuple() | set() | frozenset() if depth < _DEEPEST:
            for item in islice(value, _MOST_ITEMS):
                yield from _secrets_in(item, secret, depth + 1)


logging.getLogger("flowlet").addFilter(mask_log_record)
