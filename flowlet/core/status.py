"""What a job says of itself: what it is doing, and what is wrong with it."""

from dataclasses import dataclass
from enum import StrEnum


class JobStatus(StrEnum):
    """What `job.status` gives. Each member equals its text."""

    CREATED = "created"
    STARTING = "starting"
    RUNNING = "running"
    UNHEALTHY = "unhealthy"
    """It runs, but a connector cannot reach its server or checkpoints fail. `job.problems` says which."""
    RESTARTING = "restarting"
    """It has failed, and waits to go on from its last checkpoint."""
    STOPPING = "stopping"
    STOPPED = "stopped"
    """It can be resumed from its directory."""
    FINISHED = "finished"
    """Its input has ended, or it was drained."""
    FAILED = "failed"


ENDED = (JobStatus.STOPPED, JobStatus.FINISHED, JobStatus.FAILED)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job: where, what, how that is known, and what to do about it.

    `step` is a step's name, "checkpoints" for a fault of the store, or empty if no step is to blame.
    """

    step: str
    problem: str
    evidence: str
    advice: str
