"""Sources and sinks over Python objects."""

from .async_iterable import AsyncIterableSource
from .concat import Concat
from .iterable import IterableSource
from .sinks import ListSink, PrintSink

__all__ = ["AsyncIterableSource", "Concat", "IterableSource", "ListSink", "PrintSink"]
