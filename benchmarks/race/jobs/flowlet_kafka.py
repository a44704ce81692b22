from unittest.mock import patch

from benchmarks import flows
from benchmarks.race.jobs import flowlet_file
from flowlet.connectors.kafka import KafkaSource


def run(job, topic, rows):
    """The same flows, with a topic in place of the file."""
    with patch.object(flows, "JsonLinesSource", lambda name: KafkaSource(topic["broker"], name, bounded=True)):
        return flowlet_file.run(job, topic["name"], rows)
