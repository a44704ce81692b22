"""Says what is wrong with a job, from what its observer has seen. Each family of rules has a file."""

from flowlet.core.masking import mask_text
from flowlet.core.status import Finding

from ..observer import Observer
from .backpressure import backpressure
from .blocking import blocked_loop
from .cache import outgrown_cache, slow_reading
from .case import Case, Ranked
from .checkpoints import checkpoint_trouble
from .failures import failures
from .given_up import records_given_up
from .growth import growing_cost, growing_state
from .keys import skewed_steps
from .late import late_records
from .watermarks import held_watermarks


def diagnose(observer: Observer) -> list[Finding]:
    """Worst first. It changes nothing, and may be called from any thread."""
    case = Case(observer)
    return in_order([*of_one_process(case), *records_given_up(case), *of_event_time(case)])


def of_one_process(case: Case) -> list[Ranked]:
    """What each of several workers finds out for itself."""
    pressure = list(backpressure(case))
    origins = [finding.step for _, finding in pressure]
    slowness = [*blocked_loop(case), *pressure, *growing_cost(case)]
    # Time that a step spends reading its state from disk is not the fault of its code.
    reading = {finding.step for _, finding in slowness if slow_reading(case, finding.step)}
    return [
        *failures(case),
        *checkpoint_trouble(case, origins),
        *outgrown_cache(case, reading),
        *growing_state(case),
        *(each for each in slowness if each[1].step not in reading),
        *skewed_steps(case, set(origins)),
    ]


def of_event_time(case: Case) -> list[Ranked]:
    """These take the whole job, since a watermark comes from the splits of all workers."""
    return [*late_records(case), *held_watermarks(case)]


def in_order(ranked: list[Ranked]) -> list[Finding]:
    return [
        Finding(found.step, mask_text(found.problem), mask_text(found.evidence), mask_text(found.advice))
        for _, found in sorted(ranked, key=lambda pair: pair[0])
    ]
