"""What a job's checkpoints have been like."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckpointInfo:
    """`duration` is in seconds. Bytes are those that this checkpoint wrote; records are all that it holds."""

    id: int
    duration: float
    state_bytes: int
    in_flight_records: int
    in_flight_bytes: int


@dataclass
class History:
    completed: int = 0
    failed: int = 0
    last: CheckpointInfo | None = None
    # Why the latest attempt failed, if it did.
    problem: str | None = None
    # The checkpoint that the job resumed from, and the records in flight that it brought back.
    resumed_from: int | None = None
    restored_records: int = 0
    restarts: int = 0
