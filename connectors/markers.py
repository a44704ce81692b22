"""When a sink may start on a target whose marker does not fit the job's state."""

from flowlet import MarkerError, SinkContext, connector_log

NO_MARKER = "none"


def check_marker(
    context: SinkContext, marker: str | None, take_over: bool | str, *, name: str, sink: str, action: str, output: str
) -> set[str | None]:
    """Returns the marker if the sink takes over from it. `name` is for the log, and the other words for the error."""
    try:
        context.check_marker(marker)
    except MarkerError as error:
        found = marker or NO_MARKER
        # The marker is the position, and yet does not fit, if at-least-once runs have followed it.
        if take_over not in (True, found) and context.position != found:
            raise MarkerError(
                f"{error} To {action} from this state all the same, which can repeat or leave out {output}, "
                f"pass take_over={found!r} to {sink}"
            ) from None
        connector_log.warning("%s takes over from the marker %r", name, found)
        return {marker}
    return set()
