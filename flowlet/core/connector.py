"""What sources and sinks have in common."""

from collections.abc import Mapping

from .errors import message_of
from .masking import remember_secrets
from .status import JobStatus


class Connector:
    problem: str | None = None
    """Set while it cannot reach its server. The job is then unhealthy, and no split of a source goes idle."""

    embedded: bool = False
    """True if the program around the job calls it. In a worker's process nothing could, so a Cluster refuses it."""

    uses_frames: bool = False
    """True if a source's chunks may be Polars DataFrames, or if a sink takes such frames."""

    def describe(self) -> Mapping[str, object]:
        """Its settings by name, for the dashboard's configuration page. It is called before `open` too.

        Give secrets as they are. What is under a name like `password` or `token`, at any depth, and the password
        in a URL or a DSN, is masked on the page, and wherever it turns up in a log or an error.
        """
        return {}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        """Follows the job, which may open and close a connector several times between its start and its end.

        The first call is STARTING, before any `open`, and an error then refuses the start. Otherwise the last is
        STOPPED, FINISHED or FAILED (with the `failure`), after the last `close`. UNHEALTHY is not reported.
        """


def learn_settings(job: object, connector: Connector) -> Mapping[str, object]:
    """What it describes. For as long as the job lives, the secrets in that are masked wherever they turn up."""
    try:
        settings = dict(connector.describe())
    except Exception as error:  # It is the user's code, and no reason for a job to fail.
        return {"error": f"describe() failed: {type(error).__name__}: {message_of(error)}"}
    remember_secrets(job, settings)
    return settings
