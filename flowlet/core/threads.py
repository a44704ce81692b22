"""The one way that flowlet and its connectors use a thread, and how a busy job lets other threads run."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import ParamSpec

import anyio

from .typevars import R

P = ParamSpec("P")

_GIL_LOAN_SECONDS = 0.001
_BETWEEN_LOANS_SECONDS = 0.002

_BETWEEN_LOOKS_SECONDS = 0.0005
# More than the gap between reading two clocks, and less than it takes a thread to wake and sleep again.
_SIGN_OF_LIFE_SECONDS = 3e-6
_HAND_OVER_SECONDS = 50e-6


class _LastLook(threading.local):
    at = own_cpu = others_cpu = 0.0


_last_look = _LastLook()


def share_gil() -> None:
    """Is called between quanta. Lets a thread that waits for the GIL have it, such as that of a `def` handler.

    A busy loop drops the GIL for each poll and has it back before the waiter is awake, and every such wake-up
    restarts the interval after which Python would force a switch. The wake-ups show as the waiter's CPU time.
    """
    now, last = time.perf_counter(), _last_look
    if now - last.at < _BETWEEN_LOOKS_SECONDS or threading.active_count() == 1:
        return
    own_cpu = time.thread_time()
    others_cpu = time.process_time() - own_cpu
    busy = own_cpu - last.own_cpu > (now - last.at) / 2
    wanted = others_cpu - last.others_cpu > _SIGN_OF_LIFE_SECONDS
    last.at, last.own_cpu, last.others_cpu = now, own_cpu, others_cpu
    if busy and wanted:
        time.sleep(_HAND_OVER_SECONDS)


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
