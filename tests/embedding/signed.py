"""The metering example, with each worker saying when it is ready and which responses are its own.

No test can wait for a month. With SHORT_MONTH_SECONDS the calendar's months are that long, so that invoices fall due
during kills and reloads. Only their bounds are replaced: the flow, its operators and the clock are the real ones.
"""

import os

from examples.metering.app import app as metering
from flowlet.core.local_time import LocalCalendar

if length := round(1000 * float(os.environ.get("SHORT_MONTH_SECONDS", "0"))):
    LocalCalendar.span_of = lambda calendar, time: (time - time % length, time - time % length + length)


async def app(scope, receive, send):
    async def sign(message):
        if message["type"] == "http.response.start":
            message = message | {"headers": [*message["headers"], (b"worker", b"%d" % os.getpid())]}
        elif message["type"] == "lifespan.startup.complete":
            os.write(2, b"worker %d is ready\n" % os.getpid())
        await send(message)

    await metering(scope, receive, sign)
