"""Tools for testing flows and connectors."""

from .contract.sink import check_sink
from .contract.source import check_source
from .harness import Harness

__all__ = ["Harness", "check_sink", "check_source"]
