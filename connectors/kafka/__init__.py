"""Apache Kafka, in and out, exactly once.

aiokafka provides the connections, SASL and TLS, the wire protocol and the record codecs. Its consumer and producer
are left out: they hide refused credentials and dead brokers, create missing topics, cannot be stopped during an
outage, and pay for an object or a future per record.
"""

from .record import KafkaRecord
from .sink import KafkaSink
from .source import KafkaSource

__all__ = ["KafkaRecord", "KafkaSink", "KafkaSource"]
