"""The reporters that `flowlet run --report` names."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

import click

from flowlet.core.errors import type_name
from flowlet.core.extras import advice_on_extra

if TYPE_CHECKING:
    from flowlet.metrics import Reporter

FORMS = "log, statsd://HOST[:PORT], graphite://HOST[:PORT] or MODULE:NAME"


def make_reporter(target: str, every: float) -> "Reporter":
    """Call it once the flow is loaded, so that modules beside the flow's are found."""
    from flowlet.metrics import Graphite, Logging, Reporter, StatsD

    try:
        if target == "log":
            return Logging(every=every)
        if target.startswith(("statsd://", "graphite://")):
            url = urlsplit(target)
            options: dict[str, Any] = {"tags": dict(parse_qsl(url.query)), "every": every}
            if url.port is not None:
                options["port"] = url.port
            if prefix := url.path.strip("/"):
                options["prefix"] = prefix
            return (StatsD if url.scheme == "statsd" else Graphite)(url.hostname or "", **options)
        if ":" not in target or "/" in target:
            raise ValueError(f"write {FORMS}")
        found = resolve_name(target)
    except (ValueError, ImportError, AttributeError) as error:
        if advice := advice_on_extra(error):
            raise click.ClickException(f"--report {target}: {advice}") from error
        raise click.UsageError(f"--report {target}: {error}") from error
    if not isinstance(found, Reporter):
        raise click.UsageError(f"--report {target}: it is a {type_name(found)}, not a Reporter")
    return found
