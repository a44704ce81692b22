from flowlet import Flow
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.kafka.avro import AvroDecoder, AvroEncoder


def flow(brokers: str, registry: str, source: str, target: str):
    flow = Flow("avro")
    numbers = flow.source(KafkaSource(brokers, source, decode=AvroDecoder(registry), bounded=True))
    sink = KafkaSink(brokers, target, encode=AvroEncoder(registry, subject="numbers"))
    numbers.map(lambda record: {"n": record["n"] * 2}).sink(sink, name="out")
    return flow
