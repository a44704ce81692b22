"""Reporters that send lines of text: to StatsD, to Graphite, and to the log."""

import asyncio
import json
import logging
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from math import isfinite
from urllib.parse import quote

from flowlet.core.errors import FlowError, brief
from flowlet.core.times import Duration

from .reporter import Report, Reporter
from .reporting import require_pause

# What fits in one Ethernet frame, whatever the headers.
_DATAGRAM_BYTES = 1432
# About a millisecond of formatting.
_PIECE_BYTES = 16 << 10
_READINGS_PER_QUANTUM = 200
_PREFIX = re.compile(r"[A-Za-z]\w*(\.\w+)*", re.ASCII)


class _ToServer(Reporter):
    """It connects for each report, so it keeps nothing open, and follows a server that has moved."""

    def __init__(self, host: str, port: int, prefix: str, tags: Mapping[str, str] | None, every: Duration) -> None:
        if not isinstance(host, str) or not host:
            raise FlowError(f"a reporter's host must be a name or an address, not {brief(host)}")
        if type(port) is not int or not 0 < port < 65536:
            raise FlowError(f"a reporter's port must be an int from 1 to 65535, not {brief(port)}")
        if not isinstance(prefix, str) or not _PREFIX.fullmatch(prefix):
            raise FlowError(f"a reporter's prefix must be ASCII words joined by dots, not {brief(prefix)}")
        if not isinstance(tags, Mapping | None) or not all(isinstance(name, str) and name for name in tags or ()):
            raise FlowError(f"a reporter's tags must be a dict of names and values, not {brief(tags)}")
        self.host, self.port, self.every = host, port, require_pause(every)
        self._prefix = prefix
        self._tags = {name: str(value) for name, value in (tags or {}).items()}

    def _escaped_tags(self, labels: dict[str, str]) -> list[tuple[str, str]]:
        """Neither format has an empty value."""
        return [(_escape(name), _escape(value)) for name, value in (self._tags | labels).items() if value]


class StatsD(_ToServer):
    """Sends UDP datagrams with Datadog's tags. Counters go as their increase since the last report."""

    def __init__(
        self,
        host: str,
        port: int = 8125,
        *,
        prefix: str = "flowlet",
        tags: Mapping[str, str] | None = None,
        every: Duration = 10,
    ) -> None:
        super().__init__(host, port, prefix, tags, every)

    async def report(self, report: Report) -> None:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)
        # UDP cannot tell which address has a listener, and most agents listen on IPv4 only.
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as connection:
            connection.setblocking(False)
            connection.connect(address)
            for datagram in _pieces(self._lines(report), _DATAGRAM_BYTES):
                await loop.sock_sendall(connection, datagram[:-1])
                await asyncio.sleep(0)

    def _lines(self, report: Report) -> Iterator[str]:
        for name, labels, value, _, increase in report.readings:
            if not isfinite(value):
                continue
            tags = ",".join([f"{tag}:{text}" for tag, text in self._escaped_tags(labels)])
            head = f"{self._prefix}.{name}"
            if increase is not None:
                yield f"{head}:{_decimal(increase)}|c|#{tags}\n"
            else:
                # Most servers read a sign as a change to the gauge.
                reset = f"{head}:0|g|#{tags}\n" if value < 0 else ""
                yield f"{reset}{head}:{_decimal(value)}|g|#{tags}\n"


class Graphite(_ToServer):
    """Sends tagged series in the plaintext protocol, over TCP. Counters go as their totals."""

    def __init__(
        self,
        host: str,
        port: int = 2003,
        *,
        prefix: str = "flowlet",
        tags: Mapping[str, str] | None = None,
        every: Duration = 10,
    ) -> None:
        super().__init__(host, port, prefix, tags, every)

    async def report(self, report: Report) -> None:
        _, writer = await asyncio.open_connection(self.host, self.port)
        try:
            with closing(writer):
                for piece in _pieces(self._lines(report), _PIECE_BYTES):
                    writer.write(piece)
                    await writer.drain()
                    await asyncio.sleep(0)
            await writer.wait_closed()
        except BaseException:
            writer.transport.abort()  # A close waits until a server that has stopped reading has taken everything.
            raise

    def _lines(self, report: Report) -> Iterator[str]:
        seconds = report.metrics.time_ms // 1000
        for name, labels, value, _, _ in report.readings:
            if isfinite(value):
                # Graphite keeps the tag "name" for the series.
                pairs = (("_name" if tag == "name" else tag, text) for tag, text in self._escaped_tags(labels))
                tags = "".join([f";{tag}={text}" for tag, text in pairs])
                yield f"{self._prefix}.{name}{tags} {_decimal(value)} {seconds}\n"


class Logging(Reporter):
    """Logs one line for the job, and one for each step, subtask and split, to the logger `flowlet.metrics`."""

    def __init__(self, *, level: int = logging.INFO, every: Duration = 60) -> None:
        if type(level) is not int:
            raise FlowError(f"level must be an int, such as logging.INFO, not {brief(level)}")
        self.every = require_pause(every)
        self._level = level

    async def report(self, report: Report) -> None:
        logger = logging.getLogger("flowlet.metrics")
        if not logger.isEnabledFor(self._level):
            return
        rows: dict[tuple[tuple[str, str], ...], dict[str, float]] = {}
        for count, (name, labels, value, metric, _) in enumerate(report.readings, 1):
            # These scopes have one metric, so their label is folded into its name.
            folded = "le" if "le" in labels else metric.scope if metric.scope in ("status", "phase") else None
            if metric.scope != "status" or value:
                row = rows.setdefault(tuple([pair for pair in labels.items() if pair[0] != folded]), {})
                row[name if folded is None else f"{name}.{labels[folded]}"] = value
            if count % _READINGS_PER_QUANTUM == 0:
                await asyncio.sleep(0)
        for pairs, values in rows.items():
            # As JSON, no character of a name can start a line or pass for a field.
            fields = [f"{name}={json.dumps(text)}" for name, text in pairs]
            fields += [f"{name}={_decimal(round(value, 6))}" for name, value in values.items()]
            extra = {"job": report.metrics.name, "step": dict(pairs).get("step"), "metrics": values}
            logger.log(self._level, "%s", " ".join(fields), extra=extra)
            await asyncio.sleep(0)


@lru_cache(4096)
def _escape(text: str) -> str:
    """Percent-encoded, so different texts stay different. Graphite refuses a value that starts with a tilde."""
    return quote(text, errors="backslashreplace").replace("~", "%7E")


def _decimal(value: float) -> str:
    """Without an exponent, which not every server reads."""
    return str(value) if isinstance(value, int) else f"{value:.9f}".rstrip("0").rstrip(".")


def _pieces(lines: Iterable[str], most_bytes: int) -> Iterator[bytes]:
    piece = ""
    for line in lines:
        if piece and len(piece) + len(line) > most_bytes:
            yield piece.encode("ascii")
            piece = ""
        piece += line
    if piece:
        yield piece.encode("ascii")
