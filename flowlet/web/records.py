"""What has happened to a job, newest first."""

from flowlet.checkpoint.history import CheckpointRecord
from flowlet.core.results import ErrorInfo
from flowlet.job.control import JobControl

from .figures import Json, pick

_MOST_DEAD_LETTERS = 50
_SIZES = ("state_bytes", "in_flight_records", "in_flight_bytes")


def checkpoints(job: JobControl) -> Json:
    attempts = job.history().checkpoints
    if under_way := job.metrics(channels=False).checkpoints.under_way:
        attempts.append(under_way)
    return {"checkpoints": [_attempt(attempt) for attempt in reversed(attempts)]}


def timeline(job: JobControl) -> Json:
    events = reversed(job.history().timeline)
    return {"events": [pick(event, "time_ms", "status", "reason", "worker") for event in events]}


def errors(job: JobControl) -> Json:
    history = job.history()
    return {
        "exceptions": [
            pick(each, "time_ms", "step", "restarted", "worker") | _error(each.error)
            for each in reversed(history.exceptions)
        ],
        "dead_letters": [
            pick(each, "time_ms", "step", "record") | {"skipped": not each.dead_lettered, **_error(each.error)}
            for each in history.dead_letters[::-1][:_MOST_DEAD_LETTERS]
        ],
    }


def _error(error: ErrorInfo) -> Json:
    return {"error": pick(error, "type", "message", "traceback")}


def _attempt(attempt: CheckpointRecord) -> Json:
    return {
        "status": "completed" if attempt.info else "failed" if attempt.failure else "under_way",
        **pick(attempt, "id", "started_ms", "duration", "phases", "barriers", "failure", "waits_for", "worker"),
        **(pick(attempt.info, *_SIZES) if attempt.info else dict.fromkeys(_SIZES)),
    }
