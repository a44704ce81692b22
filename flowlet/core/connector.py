"""What sources and sinks have in common."""

from collections.abc import Mapping

from .status import JobStatus


class Connector:
    problem: str | None = None
    """Set while it cannot reach its server. The job is then unhealthy, and no split of a source goes idle."""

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
