"""A connector's place among a job's workers.

A program may hand a connector a context of its own making, written before there were workers. That is one worker.
"""

from flowlet import SinkContext, SourceContext


def owns(context: SourceContext, split: str) -> bool:
    return not hasattr(context, "owns") or context.owns(split)


def rewind_ms_of(context: SourceContext) -> int | None:
    return getattr(context, "rewind_ms", None)


def worker_of(context: SinkContext) -> int:
    return getattr(context, "worker", 0)
