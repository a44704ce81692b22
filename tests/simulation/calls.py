"""Calls from one simulated process to another, in the engine's own encoding."""

import asyncio

from flowlet.core.calls import answer, encode_call, result_of
from flowlet.core.peer import Unreachable

CALL_FAULTS = ("call lost", "answer lost", "call repeated", "call overtaken", "call outlives its caller")
# The stages of a call: its caller's before and after, and between them the called worker's, before and after.
_STAGES = {
    "fetch": ("asking for packets", "asked for packets", "serving packets", "given packets"),
    "acknowledge": ("acknowledging", "hearing an acknowledgement", "heard an acknowledgement", "acknowledged"),
}
EXCHANGE_STAGES = (*_STAGES["fetch"], *_STAGES["acknowledge"])
_ORDERS = ("open", "prepare", "start", "follow", "settle", "ended", "stop")
ORDER_STAGES = tuple(f"{when} {method}" for method in _ORDERS for when in ("told to", "done with"))
# A supervisor that loses one of these takes the worker for dead.
_VITAL = ("open", "prepare", "start", "wait", "watch")


class Route:
    """A Peer. `find` gives the Host that is at the address now, and `pause` is about how long a message travels."""

    def __init__(self, world, find, pause):
        self._world, self._find, self._pause = world, find, pause

    async def call(self, method, *arguments):
        world, random = self._world, self._world.random
        before, *theirs, after = _STAGES.get(method) or (None, f"told to {method}", f"done with {method}", None)
        await self._pass(before, arguments)
        fault = None
        if world.is_unlucky("vital call" if method in _VITAL else "message"):
            world.note(f"fault: {(fault := random.choice(CALL_FAULTS))}", method)
        host, request = self._find(), (b"".join(encode_call(method, arguments)), theirs, _shown(arguments))
        if fault in ("call repeated", "call outlives its caller"):
            # A peer's may reach the worker's next process.
            find = self._find if before else lambda: host
            world.loop.call_later(self._long(), lambda: find().serve_unheard(self._answer, *request))
        if fault == "call overtaken":
            await asyncio.sleep(self._long())
        else:
            await world.linger(self._pause)
        if fault in ("call lost", "call outlives its caller"):
            raise Unreachable("the call was lost")
        serving = host.serve(self._answer, *request)
        try:
            await asyncio.wait([serving], timeout=self._long() if fault == "answer lost" else None)
        except asyncio.CancelledError:
            if random.random() < 0.7:
                serving.cancel()
            raise
        if fault == "answer lost":
            raise Unreachable("the call was lost after its effect")
        if serving.cancelled() or serving.result() is None:
            raise Unreachable("the process is dead")
        await world.linger(self._pause)
        await self._pass(after, ())
        return result_of(method, serving.result())

    async def _answer(self, worker, call, stages, shown):
        """In the called process. None if that is dead."""
        try:
            await self._pass(stages[0], shown)
            outcome = b"".join(await answer(worker, call))
            await self._pass(stages[1], shown)
        except Unreachable:
            return None
        return outcome

    async def _pass(self, stage, details):
        world = self._world
        if stage is not None:
            world.reach(stage, *details)
        await world.stall()
        if world.dead:
            raise Unreachable("the process is dead")

    def _long(self):
        return self._world.random.choice([0.003, 0.03, 0.2]) * self._world.random.random()


def _shown(arguments):
    """An assignment has paths that differ from run to run."""
    return [each for each in arguments if isinstance(each, str | int | float | tuple | dict)]
