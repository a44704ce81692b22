"""Parquet files, on a disk or in an object store."""

from .source import ParquetSource

__all__ = ["ParquetSource"]
