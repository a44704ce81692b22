"""Workers as simulated processes on the one virtual loop, and what becomes of each."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import copy_context

import anyio

from flowlet.cluster.worker import Worker

from .calls import Route


class _Worker(Worker):
    def __init__(self, peers, cache, process):
        super().__init__(peers, cache)
        self._process = process

    async def open(self, assignment):
        options = assignment.settings.checkpoints
        self._process.remote = options and options.remote
        await super().open(assignment)


class Host:
    """One process of one worker. `begin` makes its Process, and is called in the context that is to be its own."""

    def __init__(self, world, begin, peers, cache):
        self._world, self._context, self._calls = world, copy_context(), {}
        self.process = self._context.run(begin)
        self._worker = _Worker(peers, cache, self.process)
        self.gone = world.loop.create_task(self._end_at_death(), context=self._context.copy())

    def serve(self, answer, *request):
        task = self._world.loop.create_task(answer(self._worker, *request), context=self._context.copy())
        self._calls[task] = None
        task.add_done_callback(self._calls.pop)
        return task

    def serve_unheard(self, answer, *request):
        if not self.process.death.done():
            self.serve(answer, *request)

    def kill(self, why=None):
        if not self.process.death.done():
            if why is not None:
                self._context.copy().run(self._world.note, why)
            self.process.death.set_result(None)

    def freeze(self):
        if not self.process.frozen.done():
            self._context.copy().run(self._world.note, "frozen from outside")
            self.process.frozen.set_result(None)

    async def _end_at_death(self):
        await asyncio.wait([self.process.death])
        self.process.woken.set()
        calls = list(self._calls)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, self._worker.abort(), return_exceptions=True)


class _Address(Route):
    """A Handle."""

    def __init__(self, world, launcher, index, peers):
        self._launcher, self._index, self._peers = launcher, index, peers
        self._cache = launcher.new_cache()
        self.host = launcher.start(index, peers, self._cache)
        super().__init__(world, lambda: self.host, launcher.pause)

    async def replace(self):
        """A worker on another machine may be beyond reach, and live on beside its successor."""
        world, launcher, old = self._world, self._launcher, self.host
        await self._pass("replacing a worker", (self._index,))
        lives_on = self._cache is not None and launcher.may_double and not old.process.death.done()
        if lives_on:
            world.note("a replaced worker lives on")
            launcher.doubled = True
        else:
            old.kill()
            await asyncio.wait([old.gone])
        if lives_on or world.random.random() < 0.5:
            self._cache = launcher.new_cache()
        await world.linger(0.003)
        self.host = launcher.start(self._index, self._peers, self._cache)


class Launcher:
    """Serves one supervisor. `fate` begins a worker's Process, and `new_cache` gives its scratch folder, or None."""

    def __init__(self, world, fate, new_cache):
        self.new_cache = new_cache
        self.pause = world.random.choice([0, 0.0003, 0.002])
        self.may_double = self.doubled = False
        self._world, self._fate = world, fate
        self._hosts = []

    @property
    def alive(self):
        return [host for host in self._hosts if not host.process.death.done()]

    @asynccontextmanager
    async def launch(self, count, *, briefly=False):
        world, addresses = self._world, []
        world.reach("launching", count, *["briefly"] * briefly)
        peers = [Route(world, lambda index=index: addresses[index].host, self.pause) for index in range(count)]
        addresses += [_Address(world, self, index, peers) for index in range(count)]
        try:
            yield addresses
        finally:
            with anyio.CancelScope(shield=True):
                if world.dead:  # Its workers outlive it for a moment.
                    await world.linger(0.005)
                for host in self._hosts:
                    host.kill()
                await asyncio.wait([host.gone for host in self._hosts])
            world.process.order = next(world.orders)
            world.reach("workers gone")

    def start(self, index, peers, cache):
        world, supervisor = self._world, self._world.process

        def begin():
            process = self._fate()
            process.supervisor, process.worker, process.order = supervisor, index, next(world.orders)
            process.label, process.just_read = (f"[{index}]",), supervisor.just_read
            process.endless, process.ration = supervisor.endless, supervisor.ration
            supervisor.workers.append(process)
            return process

        self._hosts.append(Host(world, begin, peers, cache))
        return self._hosts[-1]
