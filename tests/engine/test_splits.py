"""The least watermark of many splits."""

from random import Random

import pytest

from flowlet.core.times import END_OF_TIME
from flowlet.operators.splits import Moment, Splits


@pytest.mark.parametrize("seed", range(5))
def test_the_least_watermark_is_that_of_a_look_at_every_split(seed):
    random, splits = Random(seed), Splits()
    for ms in range(1000):
        name, now = str(random.randrange(12)), Moment(ms, ms)
        split = splits.hear(name, now)
        split.watermark = max(split.watermark, ms - random.randrange(50))
        splits.mark_idle(15, now, ())
        if random.random() < 0.1:
            splits.finish(name)
        for besides in (split, None):
            active = (each for each in splits.unfinished.values() if each.idle_since_ms is None and each is not besides)
            assert splits.least(besides) == min((each.watermark for each in active), default=END_OF_TIME)
        assert len(splits._heap) <= 24
