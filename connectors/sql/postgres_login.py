"""Connects to PostgreSQL, or to a pooler such as PgBouncer that may give each transaction another session."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

import asyncpg

_DEFAULTS = {"timeout": 10, "command_timeout": 60}
_POOLER_REFUSAL = "unsupported startup parameter"
# What asyncpg reads in a DSN's query. It sends the rest to the server, as settings.
_FOR_THE_CLIENT = re.compile(
    r"host|port|dbname|database|user|password|passfile|service|target_session_attrs|krbsrvname|gsslib|ssl\w+"
)
# In `options`, as in "-c search_path=shop --work-mem=1MB". A backslash escapes a space.
_SWITCH = re.compile(r"(?:-c\s*|--)([^\s=]+)=((?:\\.|\S)*)")


class Login:
    def __init__(self, dsn: str, config: Mapping[str, Any]) -> None:
        address, _, query = dsn.partition("?")
        pairs = parse_qsl(query)
        for_the_client = [pair for pair in pairs if _FOR_THE_CLIENT.fullmatch(pair[0])]
        given = {"application_name": "flowlet", **(config.get("server_settings") or {})}
        self._settings = dict(pair for pair in pairs if pair not in for_the_client) | given
        self._arguments = {**_DEFAULTS, **config, "dsn": dsn, "server_settings": given}
        self._without_settings = {
            "dsn": f"{address}?{urlencode(for_the_client)}",
            "server_settings": {"application_name": self._settings.pop("application_name")},
        }

    async def connect(self) -> tuple[Any, str]:
        """Also returns the statements that each transaction needs in order to have the user's settings."""
        # A named statement would stay behind in one of the pooler's sessions.
        pooled = self._arguments | {"statement_cache_size": 0}
        statements = [f"SELECT set_config({_literal(n)}, {_literal(v)}, true);" for n, v in self._each_setting()]
        try:
            connection = await asyncpg.connect(**self._arguments)
        except asyncpg.ProtocolViolationError as error:
            if _POOLER_REFUSAL not in str(error):
                raise
            return await asyncpg.connect(**pooled | self._without_settings), "".join(statements)
        direct = False
        try:
            if direct := await _is_direct(connection):
                return connection, ""
            # A pooler that accepts a setting may still drop it.
            script = "".join([each for each in statements if await _is_possible(connection, each)])
        except (asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            raise ConnectionError(error) from error  # During the login itself, these would mean a wrong option.
        finally:
            if not direct:
                connection.terminate()
        return await asyncpg.connect(**pooled), script

    def _each_setting(self) -> Iterator[tuple[str, str]]:
        """In the server's order, in which `options` yields to the others."""
        for name, value in _SWITCH.findall(self._settings.get("options", "")):
            yield name.replace("-", "_"), re.sub(r"\\(.)", r"\1", value)
        yield from (pair for pair in self._settings.items() if pair[0] != "options")


async def _is_direct(connection: Any) -> bool:
    """A pooler makes up the process id that it gives at the login. Without parameters, nothing is prepared."""
    status: str = await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}")
    return status == "SELECT 1"


async def _is_possible(connection: Any, statement: str) -> bool:
    """What a pooler has accepted may be meant for it alone, or be something that it was told to ignore."""
    try:
        await connection.execute(statement)
    except (asyncpg.UndefinedObjectError, asyncpg.CantChangeRuntimeParamError):
        return False
    return True


def _literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
