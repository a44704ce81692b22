"""Requests to single brokers."""

import asyncio
from collections import defaultdict
from typing import Any

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.api import Request

from flowlet import ConnectorError

from ..outages import Health
from .options import Address, Config
from .trouble import Trouble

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
        try:
            with self._health.unless_done_in(_SILENCE_SECONDS + waits_ms / 1000, f"{broker} does not answer"):
                connection = await self._take(address)
                try:
                    response = await connection.send(request)
                except BaseException:
                    connection.close()
                    raise
        except _LOGIN_ERRORS as error:
            login = self._config.connection
            user = f" of the user {login['sasl_plain_username']!r}" if login.get("sasl_plain_username") else ""
            raise ConnectorError(
                f"{broker} refused the {login['sasl_mechanism']} credentials{user} ({error.message}): "
                "check security_protocol and the sasl_ options in config"
            ) from error
        except TimeoutError as error:
            raise Trouble(f"{broker} did not answer in time") from error
        except errors.KafkaError as error:
            raise Trouble(f"{broker} closed the connection") from error
        except OSError as error:
            raise Trouble(f"cannot reach {broker}: {str(error) or type(error).__name__}") from error
        self._idle[address].append(connection)
        return response

    def close(self) -> None:
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.close()

    async def _take(self, address: Address) -> Any:
        idle, config = self._idle[address], self._config
        while idle:
            connection = idle.pop()
            if connection.connected():
                return connection
            connection.close()
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await create_conn(  # type: ignore[no-untyped-call]
                *address,
                request_timeout_ms=config.request_timeout_ms + config.fetch_max_wait_ms,
                max_idle_ms=config.connections_max_idle_ms,
                **config.connection,
            )
