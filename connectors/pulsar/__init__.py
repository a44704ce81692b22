"""Apache Pulsar, in and out, exactly once, on the official client."""

from ..arguments import needs_extra

with needs_extra("pulsar", "Pulsar"):
    from .record import PulsarRecord
    from .sink import PulsarSink
    from .source import PulsarSource

__all__ = ["PulsarRecord", "PulsarSink", "PulsarSource"]
