"""The engine agrees with the model under every seed, and a seed always does the same."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from .graph import STEPS, STRAIGHT_STEPS
from .objects import FAULTS
from .simulator import parse_seeds, simulate
from .world import REMOTE_STAGES, STAGES

_SOAK = parse_seeds(os.environ.get("SEEDS", "0-39999"))
_PIECE = 500


def test_output_is_the_models_through_every_kind_of_step_fault_and_crash():
    seen = sum((simulate(seed).seen for seed in range(250)), Counter())
    steps = [step.__name__ for step in STEPS + STRAIGHT_STEPS]
    faults = [f"fault: {stage}" for stage in ("writing", "durable", "publishing", "published", "calling", *FAULTS)]
    crashes = [f"crash: {stage}" for stage in STAGES if not stage.startswith("evict")]
    crashes += [f"crash: {stage}" for stage in REMOTE_STAGES if not seen[f"freeze: {stage}"]]
    others = ["evicted", "restored in flight", "restart", "stop", "back to a savepoint", "down", "confirmed"]
    others += [f"sends meet {time}" for time in ("a timer", "a processing-time window", "IngestionTime")]
    others += ["remote added", "empty directory", "older directory", "downloaded a base", "uploaded a part"]
    others += ["backlog full", "lands late", "fenced", "freeze: claiming", "back to a savepoint on a URL"]
    assert [event for event in steps + faults + crashes + others if not seen[event]] == []


@pytest.mark.soak
@pytest.mark.parametrize("first", _SOAK[::_PIECE])
def test_output_is_the_models_for_many_seeds(first):
    for seed in range(first, min(first + _PIECE, _SOAK.stop)):
        simulate(seed)


def test_a_seed_gives_the_same_trace_twice_and_another_seed_does_not():
    traces = [simulate(seed).trace for seed in range(8)]
    assert [simulate(seed).trace for seed in reversed(range(8))] == traces[::-1]
    assert len(set(map(repr, traces))) == len(traces)


def test_a_seed_replays_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "8-11", "--trace"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[:-1] == [line for seed in range(8, 12) for line in simulate(seed).story()]
