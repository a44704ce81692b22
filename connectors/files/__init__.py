"""Sources and sinks over files."""

from .json_lines import JsonLinesSink, JsonLinesSource

__all__ = ["JsonLinesSink", "JsonLinesSource"]
