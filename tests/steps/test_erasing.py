"""The steps keep nothing of a key where `erase` would not look."""

import pytest

from flowlet.testing import Harness
from tests.process.flows import remains
from tests.steps.flows import around

STEPS = {
    "distinct": lambda s: s.distinct(0, within=60, name="step"),
    "keyed distinct": lambda s: s.key_by(0).distinct(2, within=60, name="step"),
    "in_time_order": lambda s: s.key_by(0).in_time_order(name="step"),
    "stateful_flat_map": lambda s: s.key_by(0).stateful_flat_map(lambda old, r: (1, [] if old else [r]), name="step"),
}


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28])
@pytest.mark.parametrize("name", STEPS)
async def test_an_erased_key_starts_afresh(name, cache_bytes):
    async with Harness(around(STEPS[name], delay=1), cache_bytes=cache_bytes) as h:
        await h.send("in", *[("ann", 5, n) for n in range(80)])
        await h.restart()
        assert await h.job.erase("ann") == ["step"]
        await h.restart()
        assert not remains(h)
        h.take("out")
        await h.send("in", ("ann", 5, 0))
        await h.end()
        assert h.take("out") == [("ann", 5, 0)]
