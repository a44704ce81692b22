"""The engine agrees with the model under every seed, and a seed always does the same."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from .calls import CALL_FAULTS, EXCHANGE_STAGES, ORDER_STAGES
from .cluster_lives import RESCALING_STAGES
from .graph import STEPS, STRAIGHT_STEPS
from .objects import FAULTS
from .simulator import CLUSTERS, parse_seeds, simulate
from .world import REMOTE_STAGES, STAGES

_SOAK = [parse_seeds(text) for text in os.environ.get("SEEDS", "0-39999,1000000-1019999").split(",")]
_PIECES = [seeds[start : start + 500] for seeds in _SOAK for start in range(0, len(seeds), 500)]


def yet_to_come(groups, seeds, least):
    """Any change to the engine moves the faults, so further seeds run until an event of each group has come up."""
    for count, seed in enumerate(seeds, 1):
        seen = simulate(seed).seen
        groups = [group for group in groups if not any(seen[event] for event in group)]
        if not groups and count >= least:
            break
    return groups


def test_output_is_the_models_through_every_kind_of_step_fault_and_crash():
    steps = [step.__name__ for step in STEPS + STRAIGHT_STEPS]
    faults = [f"fault: {stage}" for stage in ("writing", "durable", "publishing", "published", "calling", *FAULTS)]
    crashes = [f"crash: {stage}" for stage in STAGES if not stage.startswith("evict")]
    others = ["evicted", "restored in flight", "restart", "stop", "back to a savepoint", "down", "confirmed"]
    others += [f"sends meet {time}" for time in ("a timer", "a processing-time window", "IngestionTime")]
    others += ["sends again with ids", "sends meet state", "extending", "crash: confirmed"]
    others += ["remote added", "empty directory", "older directory", "downloaded a base", "uploaded a part"]
    others += ["backlog full", "lands late", "fenced", "freeze: claiming", "back to a savepoint on a URL"]
    groups = [[event] for event in steps + faults + crashes + others]
    groups += [[f"crash: {stage}", f"freeze: {stage}"] for stage in REMOTE_STAGES]
    assert yet_to_come(groups, range(1000), least=120) == []


def test_several_workers_give_the_models_output_through_crashes_faulty_calls_and_rescaling():
    events = [f"{count} workers" for count in range(1, 6)] + [f"fault: {fault}" for fault in CALL_FAULTS]
    events += ["dividing", "merging", "killed", "frozen from outside", "replacing a worker", "no splits", "held back"]
    events += ["partials", "emitting partials", "stop", "drain", "savepoint of running workers", "back to a savepoint"]
    events += ["remote", "empty directory", "on other machines"]
    groups = [[event] for event in events]
    for stages in (STAGES, EXCHANGE_STAGES, ORDER_STAGES, RESCALING_STAGES):
        groups.append([f"crash: {stage}" for stage in stages])
    assert yet_to_come(groups, range(CLUSTERS, CLUSTERS + 300), least=30) == []


@pytest.mark.soak
@pytest.mark.parametrize("seeds", _PIECES, ids=lambda seeds: str(seeds.start))
def test_output_is_the_models_for_many_seeds(seeds):
    for seed in seeds:
        simulate(seed)


@pytest.mark.parametrize("seeds", [range(6), range(CLUSTERS, CLUSTERS + 2)], ids=["one process", "clusters"])
def test_a_seed_gives_the_same_trace_twice_and_another_seed_does_not(seeds):
    traces = [simulate(seed).trace for seed in seeds]
    assert [simulate(seed).trace for seed in reversed(seeds)] == traces[::-1]
    assert len(set(map(repr, traces))) == len(traces)


@pytest.mark.parametrize("seeds", ["8-11", f"{CLUSTERS + 6}-{CLUSTERS + 7}"])
def test_a_seed_replays_in_another_process(seeds):
    command = [sys.executable, "-m", "tests.simulation", seeds, "--trace"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[:-1] == [line for seed in parse_seeds(seeds) for line in simulate(seed).story()]
