"""What becomes of records that arrive behind the watermark."""

from flowlet.core.batch import Batch
from flowlet.core.times import to_datetime

from .base import Context
from .outputs import LATE


def divert_late(context: Context, late: Batch, watermarks: list[int], port: str = LATE, *, used: bool = False) -> None:
    """`watermarks` has the input's watermark as it stood before each record. With `used` the step keeps them too."""
    if not late:
        return
    if not context.counters.late and late.timestamps:
        fate = "went to .late" if context.outputs.consumed(port) else "was dropped, as nothing consumes .late"
        if used:
            fate = "serves only for results that are still to come"
        context.log.warning(
            "a record of %s came too late and %s. A longer delay in EventTime waits for such records. "
            "Further ones are counted, not logged",
            to_datetime(late.timestamps[0]).isoformat(),
            fate,
        )
    if late.timestamps:
        context.lateness.note(late.timestamps, watermarks, context.clock.now_ms() / 1000)
    context.counters.late += len(late)
    context.outputs.emit(late, port)
