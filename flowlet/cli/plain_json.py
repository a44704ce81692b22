"""Any Python value, in a form that JSON can hold."""

import math
from datetime import date
from typing import Any

from flowlet.core.errors import brief
from flowlet.core.records import field_names

_DEEPEST = 50


def plain(value: Any, depth: int = 0) -> Any:
    """What JSON cannot hold exactly is shown by its repr, so that no value is misstated and no dump fails."""
    if depth > _DEEPEST:
        return brief(value)
    if (names := field_names(value.__class__)) is not None:
        value = {name: getattr(value, name, None) for name in names}
    match value:
        case None | bool():
            return value
        case int() if -(2**63) <= value < 2**64:
            return int(value)
        case float() if math.isfinite(value):
            return float(value)
        case str():
            return value.encode(errors="backslashreplace").decode()
        case date():
            return value.isoformat()
        case dict() if all(isinstance(key, str) for key in value):
            return {plain(key): plain(item, depth + 1) for key, item in value.items()}
        case dict():
            return [plain(pair, depth + 1) for pair in value.items()]
        case list() | tuple() | set() | frozenset():
            return [plain(item, depth + 1) for item in value]
    try:
        return repr(value)
    except (RecursionError, ValueError):  # A chain of objects, or an int of thousands of digits.
        return brief(value)
