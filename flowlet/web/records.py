"""What has happened to a job, newest first."""

from flowlet.checkpoint.history import CheckpointRecord
from flowlet.core.rejects import LONGEST_RECORD
from flowlet.core.results import ErrorInfo
from flowlet.job.control import JobControl
from flowlet.observe.timeline import SavepointEvent

from .figures import Json, pick

_MOST_DEAD_LETTERS = 50
_SIZES = ("state_bytes", "in_flight_records", "in_flight_bytes")


def checkpoints(job: JobControl) -> Json:
    attempts = job.history().checkpoints
    if under_way := job.metrics(channels=False).checkpoints.under_way:
        attempts.append(under_way)
    return {"checkpoints": [_attempt(attempt) for attempt in reversed(attempts)]}


def timeline(job: JobControl) -> Json:
    history = job.history()
    return {
        "events": [
            pick(event, "time_ms", "status", "worker", "timed_out", "killed") | {"reason": event.cause}
            for event in reversed(history.timeline)
        ],
        "savepoints": [_savepoint(each) for each in reversed(history.savepoints)],
    }


def errors(job: JobControl) -> Json:
    history = job.history()
    return {
        "exceptions": [
            pick(each, "time_ms", "step", "restarted", "worker") | _error(each.error)
            for each in reversed(history.exceptions)
        ],
        "dead_letters": [
            pick(each, "time_ms", "step", "record", "shortened")
            | {"skipped": not each.dead_lettered, **_error(each.error)}
            for each in history.dead_letters[::-1][:_MOST_DEAD_LETTERS]
        ],
        "longest_record": LONGEST_RECORD,
    }


def _error(error: ErrorInfo) -> Json:
    return {"error": pick(error, "type", "message", "traceback")}


def _savepoint(entry: SavepointEvent) -> Json:
    status = "under_way" if entry.duration is None else "failed" if entry.cause else "completed"
    return pick(entry, "time_ms", "path", "duration") | {"status": status, "reason": entry.cause}


def _attempt(attempt: CheckpointRecord) -> Json:
    return {
        "status": "completed" if attempt.info else "failed" if attempt.failure else "under_way",
        **pick(attempt, "id", "started_ms", "duration", "phases", "barriers", "failure", "waits_for", "worker"),
        **(pick(attempt.info, *_SIZES) if attempt.info else dict.fromkeys(_SIZES)),
    }
