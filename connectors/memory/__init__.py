"""Sources and sinks over Python objects."""

from .concat import Concat
from .iterable import AsyncIterableSource, IterableSource
from .sinks import ListSink, PrintSink

__all__ = ["AsyncIterableSource", "Concat", "IterableSource", "ListSink", "PrintSink"]
