"""Here, and not in tests/typed, to share the broker."""

from flowlet.connectors.json import loads
from tests.files.parts import run_sink
from tests.pulsar.flows import ON_ONE_BROKER, sink_to, source_of
from tests.typed.kinds import KINDS, AsModel, AsStruct, line, order, read

pytestmark = ON_ONE_BROKER


async def test_typed_records_are_written_and_read(server):
    topic, second, bad = server.topic(), server.topic(), line('"x"')
    for each in (topic, second):
        await run_sink(sink_to(server, each, guarantee="at_least_once"), [*(order(kind, 1) for kind in KINDS), bad])
    records, [(raw, problem)] = await read(source_of(server, topic, bounded=True, type=AsStruct))
    assert (records, raw) == ([order(AsStruct, 1)] * 5, bad)
    assert "$.n" in problem
    options = {"decode": lambda data: loads(data) | {"rate": 2}, "records": True}
    records, [(raw, _)] = await read(source_of(server, second, bounded=True, type=AsModel, **options))
    assert ([each.value for each in records], raw.value) == ([order(AsModel, 1, rate=2)] * 5, bad)
