import asyncio
import gzip
from pathlib import Path
from tempfile import TemporaryDirectory

from flowlet import Checkpoints, Job
from flowlet.store.copies import replace_store
from flowlet.store.image import open_image
from tests.checkpoints.parts import at_rest
from tests.operations.format_1 import FOLDER, program


async def write(directory):
    flow, _ = program(stuck=True)
    flow._graph.nodes[0].connector.until -= 20
    # A first run that spills everything, and a second that leaves its changes in the journals.
    for cache_bytes in (1, 1 << 20):
        checkpoints = Checkpoints(directory, interval=None, cache_bytes=cache_bytes)
        async with Job(flow, checkpoints=checkpoints, batch_size=2, capacity=4) as job:
            await at_rest(job)
            await asyncio.sleep(1)
            await job.stop(timeout=0)
        flow, _ = program(stuck=True)
    with open_image(directory) as image:
        replace_store(image, directory)
    with (FOLDER / "state.mdb.gz").open("xb") as file:
        file.write(gzip.compress((directory / "state.mdb").read_bytes(), mtime=0))
    flow, ledger = program(stuck=False)
    await flow.run()
    (FOLDER / "expected.txt").write_text("".join(f"{line}\n" for line in sorted(ledger.lines)))


with TemporaryDirectory() as scratch:
    asyncio.run(write(Path(scratch)))
