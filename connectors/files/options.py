"""Checks of the options that file connectors share."""

import codecs
from collections.abc import Sequence

from flowlet import FlowError

from ..arguments import require_text


def require_encoding(encoding: str) -> str:
    """Returns the codec's own name."""
    try:
        "\n".encode(encoding)
    except (LookupError, TypeError):
        raise FlowError(f"encoding must be a name such as 'utf-8', 'utf-16' or 'cp1252', not {encoding!r}") from None
    return codecs.lookup(encoding).name


def require_separator(separator: object) -> str:
    wanted = "one character, such as ';' or '\\t'"
    return require_text(separator, "separator", wanted, lambda text: len(text) == 1 and text not in '"\r\n')


def require_columns(columns: Sequence[str]) -> tuple[str, ...]:
    listed = isinstance(columns, Sequence) and not isinstance(columns, str)
    if not listed or not columns or not all(isinstance(name, str) and name.strip() for name in columns):
        raise FlowError(f"columns must be a list of names, not {columns!r}")
    if len(set(columns)) < len(columns):
        raise FlowError(f"columns has a name twice: {columns!r}")
    return tuple(columns)
