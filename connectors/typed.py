"""Makes records of the user's class, from JSON or from plain values, which is the same in every source."""

from codecs import BOM_UTF8
from collections.abc import Callable
from functools import cache, partial
from io import BytesIO
from typing import Any, Generic

import msgspec

from flowlet import FlowError

from .arguments import require_record_class
from .decoding import Decode, decode_each, loads, may_hide_faults
from .stand_ins import StandIns, is_validated
from .typevars import T

DecodeAll = Callable[[list[bytes | None]], tuple[list[Any], dict[int, Exception]]]


class Misfit(ValueError):
    """Input that is well formed, but makes no record of the class."""


class Converter(Generic[T]):
    """One class's. pydantic builds its own models, and msgspec all else.

    Many records are tried in one call. If that fails they are made one by one, so a validator may see one twice.

    Record classes can hold each other, but a generic class reads a NamedTuple only from an array. `bytes` are Base64.
    The size of a number in a skipped field is not checked.
    """

    def __init__(self, cls: type[T], what: str = "type") -> None:
        require_record_class(cls, what)
        self.cls: type = cls
        self._decode: Callable[[bytes], Any]
        self._convert: Callable[[Any], Any]
        self._decode_array: Callable[[bytes], list[Any]] | None = None
        self._finish: Callable[[list[Any]], list[Any]] | None = None
        try:
            self._prepare_pydantic() if is_validated(cls) else self._prepare_msgspec()
        except (TypeError, NameError, RuntimeError) as error:
            raise FlowError(f"{what}={cls.__name__} cannot be decoded: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Converter, (self.cls,)

    def _prepare_pydantic(self) -> None:
        adapter = _adapter(self.cls)
        self._decode, self._convert = adapter.validator.validate_json, adapter.validator.validate_python
        self._convert_list: Callable[[list[Any]], list[Any]] = lambda values: [self._convert(each) for each in values]

    def _prepare_msgspec(self) -> None:
        stand_ins = StandIns(self.cls)
        read: Any = stand_ins.annotation
        self._finish = stand_ins.finish_all if read is not self.cls else None
        self._decode = msgspec.json.Decoder(read, dec_hook=_nested_model).decode
        self._decode_array = msgspec.json.Decoder(list[read | None], dec_hook=_nested_model).decode
        self._convert = partial(msgspec.convert, type=read, str_keys=True, dec_hook=_nested_model)
        self._convert_list = partial(msgspec.convert, type=list[read], str_keys=True, dec_hook=_nested_model)

    def convert(self, value: Any) -> T:
        """Raises a `Misfit`, which names the field."""
        try:
            return self._finished([self._convert(value)])[0]
        except Exception as error:
            raise self._misfit(error) from error

    def convert_all(self, values: list[Any]) -> tuple[list[Any], dict[int, Exception]]:
        """A record for each dict, and by index the errors of those that have None in its place."""
        try:
            return self._finished(self._convert_list(values)), {}
        except Exception:
            records: list[Any] = [None] * len(values)
        errors: dict[int, Exception] = {}
        for index, value in enumerate(values):
            try:
                records[index] = self.convert(value)
            except Misfit as error:
                errors[index] = error
        return records, errors

    def loads(self, data: bytes) -> T:
        """It refuses what `loads` refuses, with the same error."""
        if may_hide_faults(data):
            loads(data)
        try:
            return self._finished([self._decode(data.removeprefix(BOM_UTF8))])[0]
        except Exception as error:
            failure = error
        value = loads(data)
        if type(failure) is msgspec.DecodeError:  # It has NaN or an infinity, which msgspec does not read.
            return self.convert(value)
        raise self._misfit(failure) from failure

    def load_lines(self, text: bytes, flat_array: bytes | None, count: int) -> list[T] | None:
        """None if any line needs `loads`. `flat_array` has the lines with null between, if they hold no arrays."""
        try:
            if flat_array is None or self._decode_array is None:
                records = list(map(self._decode, BytesIO(text)))
            else:
                records = self._decode_array(flat_array)
                if len(records) != 2 * count - 1:
                    return None
                del records[1::2]
            return self._finished(records) if len(records) == count and all(records) else None
        except Exception:
            return None

    def _finished(self, records: list[Any]) -> list[T]:
        return records if self._finish is None else self._finish(records)

    def _misfit(self, error: Exception) -> Misfit:
        return Misfit(f"does not fit {self.cls.__name__}: {_reason(error)}")


def type_setting(cls: type | None) -> dict[str, object]:
    """For a source's `describe`."""
    return {} if cls is None else {"type": cls.__name__}


def message_decoder(decode: Decode, cls: type | None, what: str) -> DecodeAll:
    """As `decode_each`, for a broker's `decode` and `type`. A tombstone stays None."""
    if cls is None:
        return partial(decode_each, decode)
    converter: Converter[Any] = Converter(cls, what)
    return partial(decode_each, converter.loads) if decode is loads else partial(_decode_and_convert, decode, converter)


def _decode_and_convert(
    decode: Decode, converter: Converter[Any], payloads: list[bytes | None]
) -> tuple[list[Any], dict[int, Exception]]:
    values, errors = decode_each(decode, payloads)
    places = [index for index, data in enumerate(payloads) if data is not None and index not in errors]
    records, misfits = converter.convert_all([values[index] for index in places])
    for index, record in zip(places, records):
        values[index] = record
    return values, dict(sorted((errors | {places[index]: error for index, error in misfits.items()}).items()))


@cache
def _adapter(cls: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


def _nested_model(cls: type, value: Any) -> Any:
    try:
        return _adapter(cls).validate_python(value)
    except ValueError as error:
        raise ValueError(_reason(error)) from error


def _reason(error: Exception) -> str:
    if isinstance(error, msgspec.ValidationError):
        return str(error)
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        found = [(each["msg"], "".join(map(_step, each["loc"]))) for each in error.errors()[:3]]
        return "; ".join(f"{problem} - at `${path}`" if path else problem for problem, path in found)
    return f"{type(error).__name__}: {error}"


def _step(part: str | int) -> str:
    return f"[{part}]" if isinstance(part, int) else f".{part}"
