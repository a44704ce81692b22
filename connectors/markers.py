"""When a sink may start on a target whose marker does not fit the job's state."""

from flowlet import MarkerError, SinkContext, connector_log

from .workers import worker_of

NO_MARKER = "none"


def name_in_worker(name: str, context: SinkContext) -> str:
    """A name that the user has chosen for a sink's writer. Workers that shared it would fence each other."""
    return f"{name}#{worker}" if (worker := worker_of(context)) else name


def takes_over(take_over: bool | str, found: str) -> bool:
    """Each worker has a marker of its own, so `take_over` can list several."""
    return take_over in (True, found) or (isinstance(take_over, str) and found in map(str.strip, take_over.split(",")))


def to_take_over(take_over: bool | str, found: str, worker: int) -> str:
    """What to pass. It keeps what was passed for the workers before this one."""
    return f"{take_over},{found}" if worker and isinstance(take_over, str) else found


def check_marker(
    context: SinkContext, marker: str | None, take_over: bool | str, *, name: str, sink: str, action: str, output: str
) -> set[str | None]:
    """Returns the marker if the sink takes over from it. `name` is for the log, and the other words for the error."""
    try:
        context.check_marker(marker)
    except MarkerError as error:
        found = marker or NO_MARKER
        # The marker is the position, and yet does not fit, if at-least-once runs have followed it.
        if not takes_over(take_over, found) and context.position != found:
            raise MarkerError(
                f"{error} To {action} from this state all the same, which can repeat or leave out {output}, "
                f"pass take_over={to_take_over(take_over, found, worker_of(context))!r} to {sink}"
            ) from None
        connector_log.warning("%s takes over from the marker %r", name, found)
        return {marker}
    return set()
