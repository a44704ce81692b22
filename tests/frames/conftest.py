import pytest

from flowlet.operators.windows import slicing


@pytest.fixture(autouse=True)
def small_frames_stay_frames(monkeypatch):
    monkeypatch.setattr(slicing, "FEWEST_ROWS", 2)
