"""How records and their parts become fields, JSON and bytes, which is the same in every sink."""

import dataclasses
import reprlib
from collections import deque
from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from operator import methodcaller
from typing import Any, Literal
from uuid import UUID

import msgspec
import orjson

import flowlet
from flowlet import ConnectorError, ErrorInfo, Failure

from .arguments import field_names, is_pydantic, require_function

Pick = str | int | Callable[[Any], Any]
Fields = Mapping[Any, Any]

# orjson's own way with a dataclass leaves out each field whose name begins with an underscore.
_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS
_LINE_OPTIONS = _OPTIONS | orjson.OPT_APPEND_NEWLINE
_KEY_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_SORT_KEYS
_ORJSON_INTEGERS = range(-(2**63), 2**64)
_ORJSON_LEVELS = 254
_MOST_CLASSES = 1024


def fields_of(record: Any, *, renamed: bool = True, mode: Literal["python", "json"] = "python") -> Fields | None:
    """None unless the record is a mapping or of a record class.

    `renamed` gives a field the name that it has in JSON. `mode` is for pydantic, which applies its serializers.
    """
    kind: type = type(record)
    if kind is dict:
        return record  # type: ignore[no-any-return]
    if kind is Failure:
        return _dead_letter(record)
    names = field_names(kind)
    if names is None or isinstance(record, dict):
        return record if isinstance(record, Mapping) else None
    if isinstance(record, tuple) or hasattr(kind, "__dataclass_fields__"):
        return {name: getattr(record, name) for name in names}
    if isinstance(record, Mapping):
        return record
    if is_pydantic(kind):
        return found if isinstance(found := record.model_dump(mode=mode, by_alias=renamed), dict) else None
    pairs = zip(record.__struct_encode_fields__ if renamed else names, msgspec.structs.astuple(record))
    return {name: value for name, value in pairs if value is not msgspec.UNSET}


def dumps(value: Any) -> bytes:
    """Writes JSON as flowlet's sinks do: every field of a record, and integers of any size. NaN is `null`.

    - A dataclass or named tuple is an object with every field, also one such as `_id`. A Struct or pydantic model is
      what its library writes. A WindowResult has `key`, `value`, `start_ms`, `end_ms`, `timing` and `retracted`.
    - Any mapping is an object. A number, bool, None, date or UUID as a key becomes a string.
    - A tuple, deque, set or frozenset is an array, a set in no fixed order.
    - A datetime, date or time is an ISO 8601 string, a UUID or Decimal is a string, and an enum member is its value.
    - NumPy's numbers and arrays are numbers and arrays. `NaT` and the `NA` of pandas are `null`.
    - Infinity is `null` too, since most readers refuse Python's word for it. To keep it or NaN, map it to text first.
    - Bytes are decoded as UTF-8, with a backslash escape for any other byte. That cannot be reversed, so use Base64 for
      binary data.

    It raises for any other type, for a lone surrogate, and past the limits of nesting and digits.
    """
    try:
        return orjson.dumps(value, _known_form, _OPTIONS)
    except TypeError:
        return _dumps_widely(value, _known_form, _OPTIONS)


def encode_line(self: object, record: Any) -> bytes:
    """It serves as a sink's `encode`, since a method around it would cost a tenth of the writing."""
    try:
        return orjson.dumps(record, _known_form, _LINE_OPTIONS)
    except TypeError:
        return _dumps_widely(record, _known_form, _LINE_OPTIONS)


def built_in(value: Any) -> Any:
    """The numbers of NumPy as Python's, and what pandas and NumPy have for a missing value as None."""
    kind = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        if value.dtype.kind in "biuf":
            return (value.astype(float) if value.dtype.kind == "f" else value).tolist()
        return None if value.dtype.kind in "mM" and str(value) == "NaT" else value
    return None if kind.__name__ in ("NaTType", "NAType") and kind.__module__.startswith("pandas") else value


def bytes_as_text(data: bytes | bytearray | memoryview) -> str:
    return str(data, "utf-8", "backslashreplace")


def iso_text(moment: date | time) -> str | None:
    """None for the NaT of pandas, which is a datetime that differs from itself."""
    return moment.isoformat() if moment == moment else None


def reader_of(pick: Pick | None, what: str) -> Callable[[Any], Any] | None:
    if isinstance(pick, str | int):
        return flowlet.field(pick)
    if pick is not None:
        require_function(pick, what)
    return pick


def to_bytes(value: object, what: str) -> bytes | None:
    if value is None or isinstance(value, bytes | bytearray | memoryview):
        return None if value is None else bytes(value)
    if isinstance(value, str):
        return value.encode()
    raise ConnectorError(f"{what} must be bytes, text or None, not {type(value).__name__}")


def key_bytes(key: object) -> bytes | None:
    """They choose the partition, so they are fixed for good."""
    if isinstance(key, bytes | bytearray | memoryview | str):
        return to_bytes(key, "a key")
    return str(key).encode() if isinstance(key, UUID) else _key_json(key)


def _key_json(key: object) -> bytes:
    try:
        return orjson.dumps(key, _known_form_in_key, _KEY_OPTIONS)
    except TypeError:
        return _dumps_widely(key, _known_form_in_key, _KEY_OPTIONS)


def _known_form_in_key(value: Any) -> Any:
    """A dict's keys are sorted, but a dataclass or a Struct keeps the order of its fields."""
    if isinstance(value, msgspec.Struct) and not isinstance(value, Mapping):
        return orjson.Fragment(_struct_in_key(value))
    form = _known_form(value)
    if not dataclasses.is_dataclass(value):
        return form
    return orjson.Fragment(b"{%b}" % b",".join(b"%b:%b" % (dumps(name), _key_json(form[name])) for name in form))


def _known_form(value: Any) -> Any:
    """For `orjson.dumps`, which calls it with what it does not know."""
    kind: type = type(value)
    return _converter(kind)(value)


@lru_cache(_MOST_CLASSES)
def _converter(kind: type) -> Callable[[Any], Any]:
    names = field_names(kind)
    if kind is Failure:
        return _dead_letter
    if names is not None and dataclasses.is_dataclass(kind):
        if "__slots__" in vars(kind):
            return lambda value: {name: getattr(value, name) for name in names}
        declared = dict.fromkeys(names).keys()
        return lambda value: found if (found := vars(value)).keys() == declared else _attributes(value, names)
    if issubclass(kind, tuple) and hasattr(kind, "_asdict"):
        return kind._asdict  # type: ignore[no-any-return]
    if is_pydantic(kind) and not issubclass(kind, Mapping):
        return methodcaller("model_dump", mode="json", by_alias=True)
    return next((convert for bases, convert in _CONVERTERS if issubclass(kind, bases)), _built_in_or_unknown)


def _attributes(value: object, names: tuple[str, ...]) -> Fields:
    """Public attributes count too. A field may be in a slot of a base class, or only on the class."""
    found = {name: part for name, part in vars(value).items() if name in names or not name.startswith("_")}
    return found | {name: getattr(value, name) for name in names if name not in found and hasattr(value, name)}


def _built_in_or_unknown(value: Any) -> Any:
    if (found := built_in(value)) is value:
        raise TypeError
    return found


_struct_json = msgspec.json.Encoder(enc_hook=_known_form).encode
_struct_in_key = msgspec.json.Encoder(enc_hook=_known_form, order="deterministic").encode
_CONVERTERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (set | frozenset | deque | tuple, list),
    (Mapping, dict),
    (Decimal, str),
    (bytes | bytearray | memoryview, bytes_as_text),
    (float, float),
    (date | time, iso_text),
    # A `msgspec.Raw` keeps the line breaks between its parts.
    (msgspec.Struct, lambda value: orjson.Fragment(_struct_json(value).replace(b"\n", b" "))),
]


def _dumps_widely(value: Any, known_form: Callable[[Any], Any], options: int) -> bytes:
    """For what orjson has refused. Either it has a number that orjson lacks, or this raises."""
    try:
        return orjson.dumps(_widened(value, known_form, 0), None, options)
    except RecursionError:
        raise _too_deep() from None


def _widened(value: Any, known_form: Callable[[Any], Any], level: int) -> Any:
    if level > _ORJSON_LEVELS:
        raise _too_deep()
    kind = type(value)
    if isinstance(value, Enum):
        return _widened(value.value, known_form, level)
    if isinstance(value, int):
        return orjson.Fragment(_digits(value)) if _is_wide(value) else value
    if isinstance(value, dict):
        return {_widened_key(k): _widened(v, known_form, level + 1) for k, v in value.items()}
    if isinstance(value, list) or kind is tuple:
        return [_widened(part, known_form, level + 1) for part in value]
    try:
        orjson.dumps(value, None, _OPTIONS)
    except TypeError as refusal:
        try:
            form = known_form(value)
        except TypeError as error:
            raise (error if error.args else refusal) from None
        return _widened(form, known_form, level)
    return value


def _widened_key(key: Any) -> Any:
    key = built_in(key)
    if isinstance(key, Decimal):
        return str(key)
    if isinstance(key, str) and not isinstance(key, Enum):
        return str.__str__(key)
    return _digits(key) if _is_wide(key) else key


def _is_wide(value: object) -> bool:
    return isinstance(value, int) and int(value) not in _ORJSON_INTEGERS


def _digits(number: int) -> str:
    return int.__repr__(number)


def _too_deep() -> TypeError:
    return TypeError(f"the record contains itself, or is nested more than {_ORJSON_LEVELS} levels deep, JSON's limit")


def _dead_letter(failure: Failure) -> Fields:
    """It can always be written, though its record may be one that another sink has just refused."""
    record, error = failure.record, failure.error
    try:
        dumps([[[record]]])  # With room for the levels that a dead letter is wrapped in.
    except Exception:
        record = _writable(_description(record))
    texts = map(_writable, (error.type, error.message, error.traceback))
    return {"step": failure.step, "record": record, "error": ErrorInfo(*texts)}


def _description(record: object) -> str:
    for describe in (repr, reprlib.repr):
        try:
            return describe(record)
        except Exception:  # It is too deep, or has an integer of too many digits.
            continue
    return f"<{type(record).__name__}>"


def _writable(text: str) -> str:
    """Without lone surrogates."""
    return text.encode(errors="backslashreplace").decode()
