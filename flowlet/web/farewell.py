"""Lets an open page know that its worker is about to exit, so that it can tell that from a crash."""

import asyncio
import math
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A visible page asks once a second.
_BETWEEN_VISITS_SECONDS = 2.0


class Farewell:
    """Wraps a worker's app. Pages send the header Flowlet-Page, and the last answers have Flowlet-Exit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._last_visit = -math.inf
        self._status: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_status(message: Message) -> None:
            # A page that is refused, as for its token, learns nothing and keeps nobody waiting.
            if message["type"] == "http.response.start" and message["status"] == 200:
                self._last_visit = time.monotonic()
                if self._status is not None:
                    MutableHeaders(scope=message)["Flowlet-Exit"] = self._status
            await send(message)

        from_a_page = scope["path"].startswith("/api/") and "Flowlet-Page" in Headers(scope=scope)
        await self._app(scope, receive, send_with_status if from_a_page else send)

    async def say(self, status: str, patience: float) -> None:
        """Gives each open page the time to ask once more. Without one, it returns at once."""
        self._status = status
        if time.monotonic() - self._last_visit < _BETWEEN_VISITS_SECONDS:
            await asyncio.sleep(min(patience, _BETWEEN_VISITS_SECONDS))
