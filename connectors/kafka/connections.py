"""Requests to single brokers."""

import asyncio
from collections import defaultdict
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection, OAuthAuthenticator

from flowlet import ConnectorError

from ..outages import Health
from .options import Address, Config
from .protocol import Request
from .trouble import TokenTrouble, Trouble

_CONNECT_SECONDS = 8.0
_SILENCE_SECONDS = 3.0
_LOGIN_ERRORS = (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError)


class Connections:
    """Each request has a connection to itself: a broker answers in order, and a fetch may wait for data."""

    def __init__(self, config: Config, health: Health) -> None:
        self._config = config
        self._health = health
        self._idle: defaultdict[Address, list[Any]] = defaultdict(list)

    async def request(self, address: Address, request: Request[Any], waits_ms: int = 0) -> Any:
        """`waits_ms` is how long the request itself asks the broker to wait."""
        broker = f"Kafka at {address[0]}:{address[1]}"
        connection = self._take(address) or await self._make(address)
        try:
            try:
                response = await self._send(broker, connection, request, waits_ms)
            except BaseException:
                connection.close()
                raise
        except _LOGIN_ERRORS as error:
            raise self._refusal(broker, error) from error
        except TimeoutError as error:
            raise Trouble(f"{broker} did not answer in time") from error
        except (errors.IncompatibleBrokerVersion, NotImplementedError) as error:
            raise ConnectorError(f"{broker} lacks a version of {type(request).__name__} that flowlet knows") from error
        except errors.KafkaError as error:
            self._drop(address)  # If a token has expired or the broker has restarted, the others are as dead.
            raise Trouble(f"{broker} closed the connection") from error
        except OSError as error:
            raise Trouble(f"cannot reach {broker}: {str(error) or type(error).__name__}") from error
        self._idle[address].append(connection)
        return response

    def close(self) -> None:
        for address in list(self._idle):
            self._drop(address)

    def _drop(self, address: Address) -> None:
        for connection in self._idle.pop(address, ()):
            connection.close()

    def _take(self, address: Address) -> Any:
        idle = self._idle[address]
        while idle:
            connection = idle.pop()
            if connection.connected():
                return connection
            connection.close()
        return None

    async def _make(self, address: Address) -> Any:
        config = self._config
        connection = _Connection(  # type: ignore[no-untyped-call]
            *address,
            request_timeout_ms=config.request_timeout_ms + config.fetch_max_wait_ms,
            max_idle_ms=config.connections_max_idle_ms,
            **config.connection,
        )
        if config.connection["security_protocol"].startswith("SASL") and self._has_tokens():
            connection.greeting = await self._greeting()
        return connection

    def _has_tokens(self) -> bool:
        return bool(self._config.connection["sasl_mechanism"] == "OAUTHBEARER")

    async def _greeting(self) -> Any:
        """The token is got before the connection is made, so that its provider's faults are not taken for Kafka's."""
        provider, seconds = self._config.connection["sasl_oauth_token_provider"], self._config.request_timeout_ms / 1000
        try:
            with self._health.unless_done_in(_SILENCE_SECONDS, "the OAuth token provider does not answer"):
                async with asyncio.timeout(seconds) as limit:
                    return await OAuthAuthenticator(sasl_oauth_token_provider=provider).step(None)  # type: ignore[no-untyped-call]
        except Exception as error:
            what = f"gave no token in {seconds:g} s" if limit.expired() else f"failed: {type(error).__name__}: {error}"
            raise TokenTrouble(f"the OAuth token provider {what}") from error

    async def _send(self, broker: str, connection: Any, request: Request[Any], waits_ms: int) -> Any:
        with self._health.unless_done_in(_SILENCE_SECONDS + waits_ms / 1000, f"{broker} does not answer"):
            if not connection.connected():
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await connection.connect()
            response = await connection.send(request)
        # Past a quota the broker stops reading from the connection for this long, which would look like silence.
        if throttle_ms := getattr(response, "throttle_time_ms", 0):
            with self._health.unless_done_in(_SILENCE_SECONDS, f"{broker} holds this client back for a quota"):
                await asyncio.sleep(throttle_ms / 1000)
        return response

    def _refusal(self, broker: str, error: errors.BrokerResponseError) -> ConnectorError:
        if self._has_tokens() and isinstance(error, errors.SaslAuthenticationFailed):
            return TokenTrouble(f"{broker} refused the OAuth token, which may have expired: {error.args[0]}")
        login = self._config.connection
        user = f" of the user {login['sasl_plain_username']!r}" if login.get("sasl_plain_username") else ""
        return ConnectorError(
            f"{broker} refused the {login['sasl_mechanism']} credentials{user} ({error.message}): "
            "check security_protocol and the sasl_ options in config"
        )


class _Connection(AIOKafkaConnection):
    """It does the OAuth exchange itself, because aiokafka takes the refusal of a token for a welcome."""

    greeting: Any = None

    def authenticator_oauth(self) -> "_Connection":
        return self

    async def step(self, answer: bytes | None) -> Any:
        if answer:
            raise errors.SaslAuthenticationFailed(answer.decode(errors="replace"))
        greeting, self.greeting = self.greeting, None
        return greeting
