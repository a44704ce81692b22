"""Values and keys are exact from topic to topic."""

from flowlet import Checkpoints, Flow
from tests.pulsar.flows import ON_ONE_BROKER, dead_letters, read_all, sink_to, source_of

pytestmark = ON_ONE_BROKER


async def test_wide_integers_and_nan_are_read_and_a_message_too_deep_follows_on_error(server, tmp_path):
    origin, target, deep = server.topic(), server.topic(), b"[" * 201 + b"]" * 201
    await server.send(origin, [b"[18446744073709551617]", deep, b"[NaN]"])
    flow = Flow("copy")
    flow.source(source_of(server, origin, bounded=True), on_error="dead_letter").sink(sink_to(server, target, key=0))
    failures = dead_letters(flow)
    await flow.run(checkpoints=Checkpoints(tmp_path))
    written = [(record.key, record.value) for record in await read_all(server, target, decode=bytes, records=True)]
    assert written == [("18446744073709551617", b"[18446744073709551617]"), ("null", b"[null]")]
    assert [failure.record for failure in failures] == [deep]
