"""Sources and sinks over files."""

from .csv_sink import CsvSink
from .csv_source import CsvSource
from .json_lines import JsonLinesSink, JsonLinesSource
from .lines import LinesSource

__all__ = ["CsvSink", "CsvSource", "JsonLinesSink", "JsonLinesSource", "LinesSource"]
