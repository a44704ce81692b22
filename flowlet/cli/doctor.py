"""`flowlet doctor`."""

import ssl
import textwrap
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from shutil import get_terminal_size
from typing import NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

import click
import orjson

from flowlet.core.status import Finding

_FINDINGS_EXIT_CODE = 1
_LARGEST_ANSWER_BYTES = 32 << 20
_WIDEST_LINE = 120
_NOT_A_DASHBOARD = "That is no flowlet dashboard: check the port, and add the path under which it is mounted"


class _NoDiagnosis(click.ClickException):
    exit_code = 3

    def format_message(self) -> str:
        return _inert(self.message)


class _Report(NamedTuple):
    name: str
    status: str
    findings: list[Finding]


@click.command()
@click.argument("url")
@click.option("--token", envvar="FLOWLET_TOKEN", show_envvar=True, help="The dashboard's token.")
@click.option(
    "--ca-file", type=click.Path(exists=True, dir_okay=False), help="Trust the certificates in this PEM file for https."
)
@click.option("--timeout", type=click.FloatRange(0.001, 3600), default=10.0, help="Seconds to wait for an answer.")
def doctor(url: str, token: str | None, ca_file: str | None, timeout: float) -> None:
    """Ask the dashboard at URL what is wrong with its jobs.

    Exits with 0 if they are healthy, 1 if there are findings, and 3 if no diagnosis could be had.
    """
    address = _parse_url(url)
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise click.BadParameter("it may hold only printable ASCII characters", param_hint="--token")
    reports = _parse_answer(_fetch(address, token, ca_file, timeout), address)
    click.echo("\n\n".join("\n".join(_lines(report)) for report in reports) or "The dashboard has no jobs.")
    if any(report.findings for report in reports):
        raise click.exceptions.Exit(_FINDINGS_EXIT_CODE)


def _parse_url(url: str) -> SplitResult:
    """The address of the list of jobs. The query and the fragment of a URL copied from a browser are dropped."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it needs http or https, and a host")
        if parts.hostname.isdecimal():
            raise ValueError("a port alone is not enough")
        if " " in parts.netloc or not parts.netloc.isprintable():
            raise ValueError("its host has a space or a control character")
        parts.hostname.encode("idna")
        path = quote(parts.path.rstrip("/").removesuffix("/api/jobs"), safe="/%:@!$&'()*+,;=")
    except ValueError as error:
        hint = "Give the dashboard's address, such as http://127.0.0.1:8080"
        raise click.BadParameter(f"{_inert(str(error))}. {hint}", param_hint="URL") from None
    if parts.username is not None:
        raise click.BadParameter("it must not hold a user or a password: use --token", param_hint="URL")
    return parts._replace(path=f"{path}/api/jobs", query="", fragment="")


def _connection(address: SplitResult, ca_file: str | None, timeout: float) -> HTTPConnection:
    """It follows no redirect and uses no proxy, so the token goes to the given address and no other."""
    if address.scheme == "http":
        if ca_file is not None:
            raise click.BadParameter("it needs an https:// URL", param_hint="--ca-file")
        return HTTPConnection(address.netloc, timeout=timeout)
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise click.BadParameter("the file holds no certificate in PEM form", param_hint="--ca-file") from None
    return HTTPSConnection(address.netloc, timeout=timeout, context=context)


def _fetch(address: SplitResult, token: str, ca_file: str | None, timeout: float) -> bytes:
    headers = {"Accept": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    try:
        with closing(_connection(address, ca_file, timeout)) as connection:
            connection.request("GET", address.path, headers=headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise _NoDiagnosis(_explain_status(response, address, token))
                return response.read(_LARGEST_ANSWER_BYTES)
    except (OSError, HTTPException) as error:
        raise _NoDiagnosis(_explain_error(error, address, timeout)) from None


def _explain_status(response: HTTPResponse, address: SplitResult, token: str) -> str:
    answer = f"{address.geturl()} answered {response.status} {response.reason}"
    if response.status in (401, 403):
        fault = "the token was refused" if token else "it needs a token"
        return f"{answer}: {fault}. Give the dashboard's with --token or in FLOWLET_TOKEN"
    if 300 <= response.status < 400:
        return f"{answer}, to {response.getheader('Location')}. If the dashboard is there, give that address"
    if response.status >= 500:
        return f"{answer}: the server, or the one behind a proxy, is in trouble. See its log"
    return f"{answer}. {_NOT_A_DASHBOARD}"


def _explain_error(error: OSError | HTTPException, address: SplitResult, timeout: float) -> str:
    server = address.netloc
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the certificate of {server} is not trusted: {error.verify_message.rstrip('.')}. "
            "Use a host name that it is valid for, and give a private authority's certificate with --ca-file"
        )
    if isinstance(error, ssl.SSLError):
        return f"TLS with {server} failed: {error.reason or error}. If it serves plain HTTP, use http://"
    if isinstance(error, TimeoutError):
        return (
            f"{server} did not answer within {timeout:g} s. If the address is right, a function may be blocking "
            "the job's event loop: try a longer --timeout"
        )
    if isinstance(error, HTTPException | ConnectionResetError):
        hint = "If it serves TLS, use https://" if address.scheme == "http" else "Check the port"
        return f"{server} gave no complete HTTP answer. {hint}"
    return (
        f"cannot connect to {server}: {error.strerror or error}. "
        "Check the address, and that the job runs with `flowlet run --http PORT` or mounts flowlet.web.dashboard"
    )


def _parse_answer(body: bytes, address: SplitResult) -> list[_Report]:
    try:
        jobs = orjson.loads(body)["jobs"]
        if not isinstance(jobs, list):
            raise TypeError
        return [
            _Report(
                _inert(job["name"]),
                _inert(job["status"]),
                [Finding(*(_inert(found[field.name]) for field in fields(Finding))) for found in job["findings"]],
            )
            for job in jobs
        ]
    except (orjson.JSONDecodeError, KeyError, TypeError, AttributeError):
        raise _NoDiagnosis(f"{address.geturl()} did not answer with a list of jobs. {_NOT_A_DASHBOARD}") from None


def _lines(report: _Report) -> Iterator[str]:
    count = len(report.findings)
    verdict = f"{count or 'no'} finding{'' if count == 1 else 's'}"
    yield f"{click.style(report.name, bold=True)} ({report.status}): {verdict}"
    for number, finding in enumerate(report.findings, 1):
        yield ""
        title = f"{finding.step}: {finding.problem}" if finding.step else finding.problem
        yield click.style(_paragraph(f"{number}. ", title), fg="yellow", bold=True)
        yield _paragraph("   Evidence: ", finding.evidence)
        yield _paragraph("   Advice:   ", finding.advice)


def _paragraph(label: str, text: str) -> str:
    width = max(len(label) + 20, min(get_terminal_size().columns, _WIDEST_LINE))
    wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)


def _inert(text: str) -> str:
    """Spells out all that a terminal could act on, such as escapes, line breaks and changes of direction."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
