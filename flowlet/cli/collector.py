"""The garbage collector's settings in a process that does nothing but run a job."""

import gc


def tune_collector() -> None:
    """What the imports made lives for ever, and a batch of records should be gone before a collection sees it."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
