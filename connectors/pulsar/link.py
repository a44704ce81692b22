"""One connector's client: its callbacks as futures, and how errors that may pass are ridden out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import _pulsar
import pulsar
from pulsar import Result

from flowlet import ConnectorError, FlowError, run_blocking

from ..outages import Health, Outage
from ..typevars import R
from .client_log import client_log
from .options import Config

_FIRST_ANSWER_SECONDS = 5.0
_SILENCE_SECONDS = 3.0
_CLOSE_SECONDS = 0.5
# A broker takes a moment to load a topic, or to notice that the job's previous process has died.
_BUSY_SECONDS = 5.0
_BUSY_PAUSE_SECONDS = 0.2

_CREDENTIALS = "check authentication in config"
_HOPELESS = {
    Result.AuthenticationError: _CREDENTIALS,
    Result.ErrorGettingAuthenticationData: _CREDENTIALS,
    Result.AuthorizationError: "grant this role the permission",
    Result.IncompatibleSchema: "the topic must accept messages without a schema",
    Result.TopicTerminated: "the topic takes no more messages",
    Result.InvalidUrl: "check the url",
}
_UNREACHABLE = (Result.Timeout, Result.ConnectError)
_ENDS_A_START = (None, Result.TopicNotFound, *_UNREACHABLE)
_ADVICE = {
    Result.TopicNotFound: "there is no such topic, so create it first",
    Result.ConsumerBusy: "another job or consumer is using this subscription",
    Result.ProducerBusy: "another job is running with this producer name",
    Result.MessageTooBig: "raise the broker's maxMessageSize to what it was",
}


class Trouble(Outage):
    """It may pass. `code` is the client's `Result`, if the client gave one."""


class Link:
    """`forget` drops the connector's consumers or producers, which end with their client.

    The client gives up the GIL for each message, which is why a CPU-bound Python thread slows the connectors severely.
    After a start that fails on a port that is not Pulsar's, its threads can take ten seconds to end.
    """

    def __init__(
        self,
        config: Config,
        report: Callable[[str | None], None] = lambda problem: None,
        forget: Callable[[], None] = lambda: None,
        *,
        needs_log: bool = False,
    ) -> None:
        self.config = config
        self._needs_log = needs_log
        self._health = Health(report)
        self._forget = forget
        self._client: Any = None

    @property
    def client(self) -> Any:
        """The native client. Its Python wrappers block, or cost a future and a callback for each message."""
        if self._client is None:
            wanted = self.config.client.get("logger")
            self._client = client_log().new_client(self._create_client, wanted, insist=self._needs_log)
        return self._client

    def _create_client(self, logger: Any, **options: object) -> Any:
        try:
            return pulsar.Client(self.config.url, **{**self.config.client, **options, "logger": logger})._client
        except ValueError as error:
            raise FlowError(f"Pulsar's client refuses its url or config: {error}") from error

    async def partitions(self, topic: str) -> list[str]:
        """A topic without partitions is its own only one."""
        seconds = _FIRST_ANSWER_SECONDS if self._client is None else None
        return list(await self.call(f"find {topic}", self.client.get_topic_partitions_async, topic, seconds=seconds))

    async def call(self, action: str, method: Callable[..., None], *args: object, seconds: float | None = None) -> Any:
        """Calls a method whose last argument is a callback."""
        return await self.outcome(action, begin(method, *args), seconds)

    async def outcome(self, action: str, answer: asyncio.Future[Any], seconds: float | None = None) -> Any:
        server = f"Pulsar at {self.config.url}"
        try:
            with self._health.unless_done_in(_SILENCE_SECONDS, f"{server} does not answer"):
                async with asyncio.timeout(seconds or self.config.client["operation_timeout_seconds"]):
                    result, value = await answer
        except TimeoutError:
            result, value = Result.Timeout, None
        client_log().read()  # Reading frees the log's memory.
        if result == Result.Ok:
            return value
        if result in _HOPELESS:
            raise ConnectorError(f"{server} refuses to {action} ({result.name}): {_HOPELESS[result]}")
        if result in _UNREACHABLE:
            raise Trouble(f"{server} cannot be reached, or did not answer in time, to {action}", result)
        advice = f": {_ADVICE[result]}" if result in _ADVICE else ""
        raise Trouble(f"{server} could not {action} ({result.name}){advice}", result)

    async def start(self, attempt: Callable[[], Awaitable[None]]) -> None:
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                return await attempt()
            except Trouble as trouble:
                if trouble.code in _ENDS_A_START or time.monotonic() > deadline:
                    # The client takes a refused login or handshake for a failure to connect.
                    advice = ". Check the url, and authentication in config" if trouble.code in _UNREACHABLE else ""
                    raise ConnectorError(f"{trouble}{advice}") from None
            await self.close()
            await asyncio.sleep(_BUSY_PAUSE_SECONDS)

    async def persist(self, attempt: Callable[[], Awaitable[R]]) -> R:
        """Repeats a call through trouble, each time with a new client: its own pauses grow to a minute."""
        failed = False

        async def with_a_new_client() -> R:
            nonlocal failed
            if failed:
                await self.close()
            failed = True
            return await attempt()

        return await self._health.persist("Pulsar", with_a_new_client)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is None:
            return
        # An orderly close sends the last acknowledgements, and frees the names at once.
        closed = begin(client.close_async)
        self._forget()
        try:
            await asyncio.wait([closed], timeout=_CLOSE_SECONDS)
        finally:
            await run_blocking(client.shutdown)


def begin(method: Callable[..., None], *args: object) -> asyncio.Future[Any]:
    """The future never raises: it gets the client's result code and the value."""
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[Any] = loop.create_future()

    # A reader keeps its callback for good. If that kept the answer, which has the reader, neither would be freed.
    awaited = [answer]

    def settle(outcome: tuple[Any, Any]) -> None:
        if awaited and not (future := awaited.pop()).done():
            future.set_result(outcome)

    def on_client_thread(result: _pulsar.Result, value: object = None) -> None:
        with suppress(RuntimeError):  # The loop may have been closed meanwhile.
            loop.call_soon_threadsafe(settle, (result, value))

    method(*args, on_client_thread)
    return answer
