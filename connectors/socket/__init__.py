"""Lines over TCP, with or without TLS."""

from .sink import SocketSink
from .source import SocketSource

__all__ = ["SocketSink", "SocketSource"]
