"""JSON as the connectors read and write it, for a `decode=` or `encode=`, or for a step of your own."""

from .decoding import loads
from .payloads import dumps

__all__ = ["dumps", "loads"]
