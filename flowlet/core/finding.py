"""What `Job.diagnose` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job: where, what, how that is known, and what to do about it.

    `step` is a step's name, "checkpoints" for a fault of the store, or empty if no step is to blame.
    """

    step: str
    problem: str
    evidence: str
    advice: str
