"""Parquet files, on a disk or in an object store."""

from .sink import ParquetSink
from .source import ParquetSource

__all__ = ["ParquetSink", "ParquetSource"]
