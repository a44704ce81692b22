"""How large frames get, for costs that are given and not measured."""

from itertools import cycle, islice
from statistics import median

from flowlet.core.pace import FramePace


def sizes(waits, seconds_per_row):
    pace = FramePace(32_768)
    found = []
    for wait in islice(cycle(waits), 500):
        pace.record(pace.size, wait + pace.size * seconds_per_row)
        found.append(pace.size)
    return found[100:]


def test_frames_stay_large_when_most_calls_wait_for_a_busy_machine():
    assert median(sizes([0.0002, *[0.004] * 30], 50e-9)) > 20_000


def test_frames_shrink_to_a_quantum_when_their_rows_are_slow():
    assert set(sizes([0.0002], 100e-6)) <= set(range(10, 30))
