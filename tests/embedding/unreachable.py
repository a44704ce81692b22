"""A service whose job is built at import, and whose source cannot open."""

from fastapi import FastAPI

from flowlet import Job
from flowlet.connectors.memory import ListSink
from tests.checkpoints.parts import piped
from tests.helpers import Scripted


class Unreachable(Scripted):
    async def open(self, context):
        raise OSError("the source is unreachable")


app = FastAPI(lifespan=Job(piped(Unreachable(), ListSink())).lifespan)
