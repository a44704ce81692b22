"""Keeps a redirect under the prefix of a proxy, which the app knows nothing of."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RelativeRedirects:
    """The router's only redirects add or remove trailing slashes, so the last segment says where they lead."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_relative(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 307:
                headers = MutableHeaders(scope=message)
                headers["Location"] = _relative(scope["path"], headers["Location"])
            await send(message)

        await self._app(scope, receive, send_relative)


def _relative(asked: str, location: str) -> str:
    target, slashes = urlsplit(location), len(asked) - len(asked.rstrip("/"))
    name = target.path.rstrip("/").rpartition("/")[2]
    path = f"{'../' * slashes}{name}" if slashes else f"./{name}/"
    return f"{path}?{target.query}" if target.query else path
