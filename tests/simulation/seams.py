"""Everything of the engine's that the simulator replaces or watches. The rest runs as it is."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from random import Random
from unittest.mock import patch
from uuid import UUID

import anyio
from anyio._backends._asyncio import CancelScope

from flowlet.checkpoint import budget, extension, manifest, pending
from flowlet.core.heap import SteadyHeap
from flowlet.delivery import committer, outbox
from flowlet.job import directory, lifetime, savepoints, saver, supervisor
from flowlet.operators.process import lists, maps
from flowlet.operators.windows import queues, sessions, spec
from flowlet.remote import backlog, bucket, contents, copies, download, layout, log, opening, requests, start, store
from flowlet.runtime.scheduler import Scheduler
from flowlet.state import eviction, journal, timelines, timers
from flowlet.store import addresses, lmdb_store
from flowlet.store import copies as local_copies
from flowlet.store.image import EVERYTHING, open_image

from .loop import SeededClock

# Limits that a few dozen records would never reach, and values at which they do.
_SMALL_LIMITS = [
    [(eviction, "MOST_ENTRIES", 2)],
    [(budget, "_QUANTA_PER_EVICTION", 3)],
    [(budget, "_LEAST_OVERDRAFT_BYTES", 2000)],
    [(budget, "_BETWEEN_DEMANDS_SECONDS", 0.005)],
    [(outbox, "_MOST_SMALL_BATCHES", 2)],
    [(outbox, "FORCES_CHECKPOINT_BYTES", 200), (outbox, "LIMIT_BYTES", 400)],
    [(extension, "_MOST_BATCHES", 3)],
    [(extension, "_LONGEST_SECONDS", 0.02)],
    [(timers, "_PAGE", 2), (timers, "_TOLERATED_STALE", 2), (timers, "_MOST_IN_A_BUCKET", 2)],
    [(timelines, "_PAGE_SIZE", 4)],
    [(lists, "_CHUNK", 2), (maps, "_LARGEST_MAP_SORTED", 1)],
    [(sessions, "_MOST_LISTED", 0), (spec, "_FEW_WINDOWS", 1), (queues, "_MOST_MOVED_PER_SLICE", 2)],
    [(layout, "PART_BYTES", 2000), (backlog, "_FRAME_BYTES", 200)],
    [(store, "_MOST_BACKLOG_BYTES", 500)],
    [(store, "_LEAST_OUTDATED_BYTES", 80_000)],
    [(store, "_ENTRY_WEIGHT", 400_000)],
    [(bucket, "_KEYS_AT_ONCE", 4), (requests, "_MOST_REQUESTS", 2), (contents, "_SMALL_BYTES", 500)],
]
# A life lasts a fraction of a second, and each longer wait costs rounds of the loop.
_SHORT_WAITS = [(bucket, "_PATIENCE_SECONDS", 0.05), (store, "_BETWEEN_LOOKS_SECONDS", 0.05)]

_WITH_THREADS = (
    lmdb_store,
    local_copies,
    directory,
    saver,
    savepoints,
    supervisor,
    contents,
    copies,
    download,
    log,
    start,
    store,
)
_WITH_UUIDS = (manifest, committer, backlog, log, store)

_WATCHED = {
    "cutting": (pending.PendingCheckpoint, "cut_task"),
    "encoded": (pending.PendingCheckpoint, "complete"),
    "reported": (budget.Budget, "after_checkpoint"),
    "recovering": (journal.Journal, "replay"),
    "extending": (extension.Extender, "extend"),
    "downloading": (download._Download, "_report"),
}


@contextmanager
def simulated(world):
    ids, written = Random(world.random.random()), {}
    replacements = [(module, "run_blocking", thread_of(world)) for module in _WITH_THREADS]
    replacements += [(module, "uuid4", lambda: UUID(int=ids.getrandbits(128))) for module in _WITH_UUIDS]
    replacements += [(opening, "from_url", lambda url, **options: world.prefixes[url]), *_SHORT_WAITS]
    replacements += [(start, "download", _checked_download(world, written))]
    replacements += [(store.RemoteStore, "write", _noting_backlog(world))]
    replacements += [(owner, name, watched(world, stage, owner, name)) for stage, (owner, name) in _WATCHED.items()]
    replacements += [(lmdb_store.LmdbStore, "_commit", _faulty_commit(world, written))]
    replacements += [(saver, "at_rest", _backing_up(world)), (CancelScope, "__init__", _init_scope)]
    with replaced(world, replacements, _SMALL_LIMITS):
        yield


@contextmanager
def replaced(world, replacements, small_limits):
    replacements += [(lifetime, "own_context", copy_context)]  # It tells the simulated processes apart.
    for limits in small_limits:
        if world.random.random() < 0.5:
            replacements += limits
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield


def take_over(environment, world):
    random = world.random
    slow_share = random.choice([0, 0.3, 0.5])
    speeds = defaultdict(lambda: 0.02 if random.random() < slow_share else 1)

    class SeededScheduler(Scheduler):
        """Some tasks are passed over for long, so that their queues fill and their barriers come late."""

        def __init__(self):
            super().__init__()
            self._speed_of = {}

        async def wait(self, ticket):
            self._speed_of[ticket] = speeds[asyncio.current_task()]
            await super().wait(ticket)

        def _choose(self):
            queue = self._queue
            if len(queue) > 1:
                weights = [self._speed_of.get(ticket, 1) for ticket in queue]
                queue.rotate(-random.choices(range(len(queue)), weights)[0])
            return queue.popleft()

    environment.scheduler = SeededScheduler
    environment.clock = SeededClock(world.loop, random, cost=random.choice([0.000_005, 0.000_05, 0.000_3]))
    environment.random = Random(random.random())
    environment.heap = SteadyHeap()


def thread_of(world):
    async def run_blocking(fn, *arguments, **options):
        """Like a thread, it calls `fn` at some instant while the loop goes on, and cannot be cancelled."""
        outcome, slowness = world.loop.create_future(), world.random.choice([0.0002, 0.003])

        def call():
            try:
                report = outcome.set_result, fn(*arguments, **options)
            except Exception as error:
                report = outcome.set_exception, error
            world.loop.call_later(slowness * world.random.random(), *report)

        world.loop.call_later(slowness * world.random.random(), call)
        with anyio.CancelScope(shield=True):
            return await asyncio.shield(outcome)

    return run_blocking


def watched(world, stage, owner, name):
    original = getattr(owner, name)

    def reaching(*arguments, **options):
        world.reach(stage)
        return original(*arguments, **options)

    return reaching


def _backing_up(world):
    """Going back to a savepoint is exact only with targets from the same instant."""
    at_rest = saver.at_rest

    def backing_up(manifest):
        world.back_up()
        return at_rest(manifest)

    return backing_up


def _faulty_commit(world, written):
    commit = lmdb_store.LmdbStore._commit

    def faulty_commit(self, changes):
        before, after = ("writing", "durable") if addresses.MANIFEST in changes.values else ("evicting", "evicted")
        world.hazard("store", before, len(changes.values))
        commit(self, changes)
        for address, value in changes.values.items():
            if address.startswith(addresses.BACKLOG) and value is not None:
                written[address.hex()] = _entries(self)
        world.hazard("store", after)

    return faulty_commit


def _entries(source):
    return {address: value for address, value in source.scan(EVERYTHING) if not address.startswith(addresses.LINK)}


def _checked_download(world, written):
    """The output would show only those differences that the rest of the run happens to read."""
    fetch = start.download

    async def checked_download(remote, folder, *arguments):
        await fetch(remote, folder, *arguments)
        world.note("downloaded a base" if remote.last.base.count else "downloaded")
        with open_image(folder) as image:
            same = _entries(image) == written[remote.last.transaction]
        world.require(same, "a download differs from the store that was uploaded")

    return checked_download


def _noting_backlog(world):
    write = store.RemoteStore.write

    def noting_backlog(self, changes):
        if self._counters.backlog_bytes >= store._MOST_BACKLOG_BYTES:
            world.note("backlog full")
        return write(self, changes)

    return noting_backlog


class _OrderedSet(dict):
    add = dict.setdefault
    remove = dict.__delitem__

    def discard(self, member):
        self.pop(member, None)


def _init_scope(scope, *arguments, _init=CancelScope.__init__, **options):
    """anyio cancels the members of a set, whose order would depend on their addresses."""
    _init(scope, *arguments, **options)
    scope._tasks, scope._child_scopes = _OrderedSet(), _OrderedSet()
