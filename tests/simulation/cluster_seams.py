"""What the simulator replaces or watches in a cluster, besides that of seams.py."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from uuid import UUID

from flowlet.checkpoint import redistribution
from flowlet.cluster import alignment, savepoints, stores, supervisor, workers
from flowlet.job.lifetime import Lifetime
from flowlet.observe.observer import Observer
from flowlet.operators.windows import partials
from flowlet.runtime import outgoing
from flowlet.runtime.execution import Execution
from flowlet.store.image import open_image
from flowlet.store.lmdb_file import FILE_NAME

from .outside import Target
from .seams import replaced, take_over, thread_of, watched

_SMALL_LIMITS = [
    [
        (alignment, "MOST_LEAD_RECORDS", 0),
        (workers, "_ALIGNING_SECONDS", 0.006),
        (workers, "_MOST_ALIGNMENTS_A_SECOND", 500),
    ],
    [(alignment, "_MOST_SAMPLES", 2)],
    [(partials, "_MOST_HELD", 1)],
    [(outgoing, "_MOST_BYTES_AT_ONCE", 1)],
    [(redistribution, "_BYTES_AT_ONCE", 600)],
]
_WATCHED = {
    "redistributing": (redistribution.Redistribution, "_entries"),
    "dividing": (stores.Stores, "divide"),
    "merging": (stores.Stores, "merge"),
    "switching": (stores.Stores, "_commit"),
    "removing stores": (stores.Stores, "remove_others"),
    "finishing": (Execution, "allow_finishing"),
    "emitting partials": (partials.PartialsBySlice, "flush"),
}


def simulated_cluster(world):
    ids = Random(world.random.random())
    threaded = (redistribution, savepoints, stores, supervisor)
    replacements = [(module, "run_blocking", thread_of(world)) for module in threaded]
    replacements += [(owner, name, watched(world, stage, owner, name)) for stage, (owner, name) in _WATCHED.items()]
    replacements += [(stores, "uuid4", lambda: UUID(int=ids.getrandbits(128))), (stores, "open_image", _open_copy)]
    replacements += [(Lifetime, "__init__", _taking_over(world)), *_backing_up(world)]
    replacements += [(alignment.Leads, "too_long", _noting_leads(world))]
    # Each of the many processes would take two samples that nothing reads.
    replacements += [(Observer, "_try_to_sample", lambda observer: None)]
    return replaced(world, replacements, _SMALL_LIMITS)


def _taking_over(world):
    init = Lifetime.__init__

    def taking_over(self, *arguments, **options):
        init(self, *arguments, **options)
        take_over(self.environment, world)

    return taking_over


@contextmanager
def _open_copy(directory):
    """One real process cannot open a file of LMDB twice, and a worker may have this one open."""
    with TemporaryDirectory(dir=directory.parents[3]) as folder:
        shutil.copy(directory / FILE_NAME, folder)
        with open_image(Path(folder)) as image:
            yield image


def _backing_up(world):
    """A savepoint's images are taken one by one. They go with the targets only if those stand still meanwhile."""
    settle, settled = workers.Workers.settle, supervisor.settled

    async def settling(*arguments, **options):
        rests = await settle(*arguments, **options)
        if options.get("published"):  # The wait for a preload may end while the savepoint is still written.
            world.back_up()
        return rests

    def comparing(manifests):
        backup = world.process.backup or ()
        if any(isinstance(part, Target) and part.records != before["records"] for part, before in backup):
            world.process.backup = None
        return settled(manifests)

    return [(workers.Workers, "settle", settling), (supervisor, "settled", comparing)]


def _noting_leads(world):
    too_long = alignment.Leads.too_long

    def noting(*arguments):
        if held := too_long(*arguments):
            world.note("held back")
        return held

    return noting
