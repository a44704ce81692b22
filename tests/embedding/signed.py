"""The metering example, with each worker saying when it is ready and which responses are its own."""

import os

from examples.metering.app import app as metering


async def app(scope, receive, send):
    async def sign(message):
        if message["type"] == "http.response.start":
            message = message | {"headers": [*message["headers"], (b"worker", b"%d" % os.getpid())]}
        elif message["type"] == "lifespan.startup.complete":
            os.write(2, b"worker %d is ready\n" % os.getpid())
        await send(message)

    await metering(scope, receive, sign)
