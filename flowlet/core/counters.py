"""The figures that the engine keeps as it runs."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """One subtask's totals since the job started."""

    records_in: int = 0
    records_out: int = 0
    late: int = 0
    failed: int = 0
    dead_lettered: int = 0
