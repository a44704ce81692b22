"""What the runs of one job are given: its sizes, its log, time and chance."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from flowlet.core.clock import Clock
from flowlet.core.counters import Counters
from flowlet.core.heap import Heap, SteadyHeap
from flowlet.core.log import Log
from flowlet.core.peer import Peer
from flowlet.core.rejects import Rejects
from flowlet.core.sizer import Sizer

from .scheduler import Scheduler


@dataclass
class Environment:
    """Everything that a run takes from outside the flow. Tests replace time, chance and the order of turns."""

    log: Log
    batch_size: int
    capacity: int
    capacity_bytes: int
    clock: Clock = field(default_factory=Clock)
    heap: Heap = field(default_factory=Heap)
    random: Random = field(default_factory=Random)
    scheduler: type[Scheduler] = Scheduler
    strict: bool = False
    # The job's workers, if it has several.
    peers: Sequence[Peer] = ()
    # By step and subtask. They outlast a run, since a job may take several.
    counters: dict[tuple[str, int], Counters] = field(default_factory=dict)
    rejects: dict[str, Rejects] = field(default_factory=dict)

    def put_under_test(self, clock: Clock) -> None:
        self.clock, self.heap, self.strict = clock, SteadyHeap(), True

    def join(self, peers: Sequence[Peer]) -> None:
        self.peers = peers

    def new_sizer(self) -> Sizer:
        return Sizer(self.capacity, self.capacity_bytes, self.heap)
