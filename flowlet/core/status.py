"""What a job is doing."""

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
