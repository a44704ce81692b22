"""PostgreSQL and SQLite tables as sinks, exactly once."""

from .postgres import PostgresSink
from .sqlite import SqliteSink

__all__ = ["PostgresSink", "SqliteSink"]
