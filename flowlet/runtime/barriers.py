"""How one task lines up the barriers of a checkpoint that keeps its place in the queues."""

from collections.abc import Collection, Hashable
from enum import Enum, auto


class BarrierState(Enum):
    IDLE = auto()
    COLLECTING = auto()
    """Some inputs have yet to deliver their barrier."""
    COMPLETE = auto()
    """All have. The task finishes what it is doing, such as firing windows."""
    AT_CUT = auto()
    """The task waits until its snapshot has been encoded."""


class BarrierAligner:
    """Goes through the states in order, and from any of them back to IDLE. It never waits, and touches no channel."""

    def __init__(self) -> None:
        self.state = BarrierState.IDLE
        self.paused: set[Hashable] = set()

    def expect(self, inputs: Collection[Hashable], *, aligned: bool) -> None:
        """If `aligned`, an input is paused from its barrier on, so that no later record gets into the snapshot."""
        assert self.state is BarrierState.IDLE
        self._missing, self._aligned = set(inputs), aligned
        self.state = BarrierState.COLLECTING if inputs else BarrierState.AT_CUT

    def arrive(self, source: Hashable) -> None:
        assert self.state is BarrierState.COLLECTING
        self._missing.remove(source)
        if self._aligned:
            self.paused.add(source)
        if not self._missing:
            self.state = BarrierState.COMPLETE

    def reach_cut(self) -> bool:
        """The task could take input now. Says whether it must stop instead."""
        if self.state is BarrierState.COMPLETE:
            self.state = BarrierState.AT_CUT
        return self.state is BarrierState.AT_CUT

    def reset(self) -> None:
        """The barrier has passed, or was withdrawn."""
        self.state, self.paused = BarrierState.IDLE, set()
