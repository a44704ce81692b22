"""Apache Pulsar, in and out, exactly once, on the official client."""

from flowlet import FlowletError


class _MissingExtra(FlowletError, ImportError):
    pass


try:
    from .record import PulsarRecord
    from .sink import PulsarSink
    from .source import PulsarSource
except ModuleNotFoundError as error:
    raise _MissingExtra("Pulsar needs pulsar-client: pip install 'flowlet-dataflow[pulsar]'") from error

__all__ = ["PulsarRecord", "PulsarSink", "PulsarSource"]
