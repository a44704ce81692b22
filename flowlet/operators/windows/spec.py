"""Chooses the operator for a window."""

from dataclasses import dataclass
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import Reduce
from flowlet.windows import (
    Assigner,
    Calendar,
    Count,
    Global,
    Session,
    Sliding,
    Tumbling,
    assigner_definition,
    tumbles,
    zone_finder,
)

from ..base import Context, Operator
from .base import Firing, WindowOperator
from .counts import CountPanes, SlidingCounts
from .on_the_clock import OnTheClock
from .pane_kinds import FixedPanes, SessionPanes
from .partials import OnePartialEach, PartialsBySlice
from .queues import queues_for
from .sessions import SessionWindows
from .sliced import TumblingWindows
from .slicing import SlidingSlices, TumblingSlices
from .sliding import SlidingWindows
from .zoned import ZonedPanes, ZonedWindows

# Up to this many count windows, adding a record to each costs no more than a queue of slices does.
# Stored state depends on it.
_FEW_WINDOWS = 4


@dataclass(frozen=True)
class WindowSpec:
    assigner: Assigner
    firing: Firing
    # Whether it goes by processing time, and whether its results have an event time.
    on_the_clock: bool
    timed: bool

    def build(self, context: Context, aggregator: Aggregation) -> Operator:
        if self.on_the_clock:
            return OnTheClock(context, lambda context: self._operator(context, aggregator))
        return self._operator(context, aggregator)

    def combines(self, aggregator: Aggregation) -> bool:
        """Whether partial results, merged, are sure to give what their records would."""
        mergeable = merges_by_choice(aggregator) and not aggregator.grows_with_records and self.firing.once
        in_slices = tumbles(self.assigner) or self._slides_by_slices
        in_sessions = isinstance(self.assigner, Session) and aggregator.merges_either_way
        return mergeable and not self.on_the_clock and (in_slices or in_sessions)

    def why_rows(self, aggregator: Aggregation) -> str:
        """Empty if it can aggregate frames."""
        if zone_finder(self.assigner):
            return "its window's tz is a function of the key"
        if self.on_the_clock or not (tumbles(self.assigner) or self._slides_by_slices):
            return "only tumbling, calendar and sliding windows in event time that fire once work on columns"
        if not self.firing.once:
            return "its window has early or late results"
        return "" if aggregator.reduction else "its aggregator is not Count, or Sum, Min, Max or Mean of a field"

    def build_partials(self, context: Context, aggregator: Aggregation, window: str) -> Operator:
        match self.assigner:
            case Tumbling() | Calendar() as assigner:
                return PartialsBySlice(context, aggregator, window, TumblingSlices(assigner))
            case Sliding() as assigner:
                return PartialsBySlice(context, aggregator, window, SlidingSlices(assigner))
        return OnePartialEach(context, aggregator, window)

    def definition(self, aggregator: Aggregation) -> dict[str, Any]:
        definition = {**assigner_definition(self.assigner), **self.firing.definition(), **aggregator.definition}
        if self.on_the_clock:
            definition["time"] = "processing"
        if self._slides_by_slices and aggregator.can_merge:
            definition["slices"] = queues_for(aggregator).stored_name
        return definition

    @property
    def shares_records(self) -> bool:
        """Whether a record is added to several accumulators, even by an aggregator that can merge."""
        assigner = self.assigner
        if isinstance(assigner, Sliding):
            return assigner.size_ms > assigner.every_ms and not self._slides_by_slices
        return isinstance(assigner, Count) and assigner.size != assigner.every

    @property
    def _slides_by_slices(self) -> bool:
        assigner = self.assigner
        return self.firing.once and isinstance(assigner, Sliding) and assigner.size_ms >= assigner.every_ms

    def _operator(self, context: Context, aggregator: Aggregation) -> WindowOperator:
        assigner, once = self.assigner, self.firing.once
        options = {"firing": self.firing, "timed": self.timed, "on_the_clock": self.on_the_clock}
        match assigner:
            case Calendar() if zone_finder(assigner) and once:
                return ZonedWindows(context, assigner, aggregator)
            case Calendar() if zone_finder(assigner):
                return ZonedPanes(context, assigner, aggregator=aggregator, **options)
            case Tumbling() | Calendar() if once:
                return TumblingWindows(context, assigner, aggregator)
            case Sliding() if self._slides_by_slices and aggregator.can_merge:
                return SlidingWindows(context, assigner, aggregator)
            case Session() if once:
                return SessionWindows(context, assigner, aggregator)
            case Session():
                return SessionPanes(context, assigner, aggregator=aggregator, **options)
            case Count() if once and assigner.size > _FEW_WINDOWS * assigner.every and merges_by_choice(aggregator):
                return SlidingCounts(context, assigner, aggregator=aggregator, **options)
            case Count():
                return CountPanes(context, assigner, aggregator=aggregator, **options)
            case Tumbling() | Calendar() | Sliding() | Global():
                return FixedPanes(context, assigner, aggregator=aggregator, **options)


def merges_by_choice(aggregator: Aggregation) -> bool:
    """A tumbling or count window gives `reduce` the records one by one, so its function need not be associative."""
    return aggregator.can_merge and aggregator.definition["aggregator"] != Reduce.STORED_NAME
