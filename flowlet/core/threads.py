"""The one way that flowlet and its connectors use a thread."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import ParamSpec, TypeVar

import anyio

P = ParamSpec("P")
R = TypeVar("R")

_GIL_LOAN_SECONDS = 0.001
_BETWEEN_LOANS_SECONDS = 0.002


async def run_blocking(fn: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `fn` on a thread of its own. When cancelled, it still waits for `fn` to return.

    A busy event loop starves a thread that keeps giving up the GIL, as LMDB and file calls do, by a factor
    of hundreds. So the loop blocks for one millisecond in three while the thread runs.
    """
    loop = asyncio.get_running_loop()
    outcome: Future[R] = Future()
    ended: asyncio.Future[None] = loop.create_future()

    def call() -> None:
        try:
            outcome.set_result(fn(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # The loop may have been closed meanwhile.
            loop.call_soon_threadsafe(ended.set_result, None)

    thread = threading.Thread(target=call, name="flowlet", daemon=True)
    thread.start()
    cancellation: asyncio.CancelledError | None = None
    with anyio.CancelScope(shield=True):
        thread.join(_GIL_LOAN_SECONDS)
        while thread.is_alive():
            try:
                await asyncio.wait([ended], timeout=_BETWEEN_LOANS_SECONDS)
            except asyncio.CancelledError as error:  # A shield does not stop Task.cancel().
                cancellation = error
            thread.join(_GIL_LOAN_SECONDS)
    if cancellation is not None:
        raise cancellation
    return outcome.result()
