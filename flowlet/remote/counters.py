"""What can be observed of a remote."""

from dataclasses import dataclass


@dataclass
class RemoteCounters:
    """From the job's start on."""

    # Its URL, once it has been opened.
    name: str | None = None
    uploaded_bytes: int = 0
    # About what the directory has and the remote has not.
    backlog_bytes: int = 0
    stored_bytes: int = 0
    # Of the start's download, if it needed one: so far, and in all.
    downloaded_bytes: int = 0
    download_bytes: int = 0
    # Why what is outdated cannot be removed, if it cannot.
    problem: str | None = None
