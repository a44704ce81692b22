"""An object store in memory. It stands in for obstore, so that the engine's `Bucket` runs as it is."""

import asyncio
from collections import defaultdict
from functools import partial

import anyio
from obstore.exceptions import AlreadyExistsError

from flowlet.remote.layout import BASES, CLAIM, LOG, decode_header, frames_in, number_in, unseal

from .world import Injected

FAULTS = ("refused", "reply lost", "late", "hangs", "reply hangs", "outage", "retried", "conflict")


class Prefix:
    """A request's effect is atomic, and nothing else is: it comes at any time from the call on, or never."""

    def __init__(self, world, url):
        self.url, self.objects = url, {}
        # The highest claim, and that of each process.
        self.claimed, self.claims = 0, {}
        # The highest of any segment, or None before the first.
        self.checkpoint = None
        self._end = 0
        self._world = world
        # By process, so that a quick owner gets much done between two requests of a slow start.
        self._pauses = defaultdict(lambda: world.random.choice([0, 0.0003, 0.001, 0.004]))

    def list(self, folder, chunk_size):
        return _Pages(self, f"{folder}/" if folder else "", min(chunk_size, self._world.random.choice([3, 1000])))

    async def page(self, start, after, size):
        def look():
            objects = {path + key: data for path, inner in self._within() for key, data in inner.objects.items()}
            keys = sorted(key for key in objects if key.startswith(start) and key > after)
            return [{"path": key, "size": len(objects[key])} for key in keys[:size]], len(keys) > size

        return await self._request("listing", "listed", after or start, look)

    async def get_async(self, key):
        if (data := await self._request("fetching", "fetched", key, partial(self.objects.get, key))) is None:
            raise FileNotFoundError(key)
        return _Body(data)

    async def put_async(self, key, data, mode):
        assert mode == "create"
        world = self._world

        def create():
            if key in self.objects:
                return False
            self.objects[key] = data
            if not key.startswith(LOG) or number_in(key) <= self._end:  # One in a collected place means nothing.
                return True
            self._end = number_in(key)
            if data == CLAIM:
                self.claimed = self.claims[world.process] = self._end
            else:
                header = decode_header("", next(frames_in(unseal("", key, memoryview(data)))))
                self.checkpoint = max(self.checkpoint or 0, header.checkpoint)
            return True

        if key.startswith(LOG):
            stages = ("claiming", "claimed") if data == CLAIM else ("uploading", "uploaded")
        else:
            stages = ("basing", "based") if key.startswith(BASES) else ("uploading a part", "uploaded a part")
        if not await self._request(*stages, key, create, creates=True):
            raise AlreadyExistsError(key)

    async def delete_async(self, keys):
        """In two requests, so that any of the keys may be left."""

        def delete(some):
            for path, inner in self._within():
                for key in some:
                    if key.startswith(path):
                        inner.objects.pop(key.removeprefix(path), None)

        first = self._world.random.sample(keys, self._world.random.randint(0, len(keys)))
        for some in (first, keys):
            await self._request("collecting", "collected", some, partial(delete, some))

    def _within(self):
        """Itself and the prefixes under it, such as a cluster's workers', each with its path from here."""
        own = f"{self.url}/"
        paths = ((f"{url}/", prefix) for url, prefix in self._world.prefixes.items())
        return [(path.removeprefix(own), prefix) for path, prefix in paths if path.startswith(own)]

    async def _request(self, before, after, subject, effect, creates=False):
        world, random = self._world, self._world.random
        if world.dead:
            raise Injected("the process is dead")
        fault = self._fault(creates)
        try:
            await self._travel(before, subject)
            if fault == "late":
                await self._fail(hanging=random.random() < 0.5)
        except BaseException:
            # It has been sent, whatever has become of its caller.
            if fault == "late" or random.random() < 0.5:
                world.loop.call_later(random.choice([0.003, 0.03, 0.3]) * random.random(), self._land, subject, effect)
            raise
        if fault == "conflict":
            raise AlreadyExistsError("ConditionalRequestConflict")
        if fault in ("refused", "hangs", "outage"):
            await self._fail(hanging=fault == "hangs")
        result = effect()
        if fault == "retried":  # The client's own second try, which may meet its first.
            await self._travel(after, subject)
            result = effect()
        await self._travel(after, subject)
        if fault in ("reply lost", "reply hangs"):
            await self._fail(hanging=fault == "reply hangs")
        return result

    def _fault(self, creates):
        world, process = self._world, self._world.process
        if world.loop.now < process.cut_off_until:
            return "outage"
        # A start ends at its first failed request, and makes a dozen.
        if not world.is_unlucky("remote") or (not process.started and world.random.random() < 0.85):
            return None
        fault = world.random.choice(FAULTS if creates else FAULTS[:-2])
        world.note(f"fault: {fault}")
        if fault == "outage":
            process.cut_off_until = world.loop.now + world.random.choice([0.02, 0.3]) * world.random.random()
        return fault

    async def _travel(self, stage, subject):
        world = self._world
        # Never no wait at all, or a caller that tries again at once would hold the loop. And never until the deadline.
        await asyncio.sleep(self._pauses[world.process] * min(5, world.random.expovariate(1)))
        world.reach(stage, subject)
        await world.stall()
        if world.dead:
            raise Injected("the process is dead")

    async def _fail(self, hanging):
        if hanging:
            await anyio.sleep_forever()
        raise Injected("remote fault")

    def _land(self, subject, effect):
        self._world.note("lands late", subject)
        effect()


class _Pages:
    """Each page shows the keys after the last one's, as they are by then."""

    def __init__(self, prefix, start, size):
        self._prefix, self._start, self._size = prefix, start, size
        self._after, self._more = "", True

    async def __anext__(self):
        if self._more:
            page, self._more = await self._prefix.page(self._start, self._after, self._size)
            if page:
                self._after = page[-1]["path"]
                return page
        raise StopAsyncIteration


class _Body:
    def __init__(self, data):
        self._data = data

    async def bytes_async(self):
        return self._data
