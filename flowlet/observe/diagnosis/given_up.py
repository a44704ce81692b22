"""A step that skips many of its records, or sends them to the dead letters."""

from collections.abc import Iterator

from flowlet.core.rejects import shorten
from flowlet.core.status import Finding

from .case import Case, Harm, Ranked
from .span import Span
from .wording import duration, percent

_BEATS = 30
_FEWEST = 10
_SHARE = 0.01
_LONGEST_MESSAGE = 200


def records_given_up(case: Case) -> Iterator[Ranked]:
    whole_run = case.last(float("inf"))
    recent = case.last(_BEATS) if case.running else whole_run
    for name, step in case.steps.items():
        if step.node.on_error == "fail":
            continue
        # However few they are, it is a fault if all of them fail.
        failed, taken = _counts(recent, name)
        if failed and failed >= min(taken, max(_FEWEST, taken * _SHARE)):
            yield Harm.DROPS_RECORDS, _finding(case, recent, name)
            continue
        failed, taken = _counts(whole_run, name)
        if failed and failed == taken:
            yield Harm.DROPS_RECORDS, _finding(case, whole_run, name)


def _counts(span: Span, name: str) -> tuple[float, float]:
    failed = span.gain(name, "failed")
    is_source = span.last.steps[name].kind == "source"
    return failed, max(failed, failed + span.gain(name, "records_out") if is_source else span.gain(name, "records_in"))


def _finding(case: Case, span: Span, name: str) -> Finding:
    failed, taken = _counts(span, name)
    skips = case.steps[name].node.on_error == "skip"
    fate = "were skipped" if skips else "went to the dead letters"
    evidence = f"{failed:,.0f} of {taken:,.0f} records in {duration(span.seconds)} {fate}."
    if errors := [each.error for each in case.history.dead_letters if each.step == name]:
        evidence += f" The latest error was {errors[-1].type}: {shorten(errors[-1].message, _LONGEST_MESSAGE)}"
    afterwards = (
        'Skipped records are lost, and on_error="dead_letter" would keep them.'
        if skips
        else "Then feed the dead letters in again."
    )
    advice = (
        f"Fix the step or its input: the dashboard's Errors tab has the latest records and tracebacks. {afterwards}"
    )
    return Finding(name, f"{percent(failed / taken)} of its records fail", evidence, advice)
