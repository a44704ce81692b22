"""`flowlet plan`."""

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import Literal

import click

from flowlet.checkpoint.options import require_place
from flowlet.core.errors import FlowError, MissingExtra
from flowlet.core.options import require_url
from flowlet.core.share import Share
from flowlet.core.times import epoch_ms
from flowlet.operators.outputs import MAIN
from flowlet.operators.stateless import Forward
from flowlet.plan.division import divide, refuse_dropped_exchanges, refuse_embedded
from flowlet.plan.graph import graph_of
from flowlet.plan.planner import Edge, Plan, Step, make_plan

from .logs import WorkerLog
from .run import count_of_workers, drop_state_option, refuse_without, rewind_option
from .summary import printable
from .target import load_flow, set_option

# All that Mermaid, or the Markdown and HTML in its labels, could take for syntax. Inside a word, - and _ are not.
_MERMAID_SYNTAX = re.compile(r"[^\w -]|(?<![^\W_])[_-]|[_-](?![^\W_])")

# How records choose a worker. Otherwise they all go to worker 0.
_CROSSINGS = {"key": "by key", "rebalance": "in turn", "shuffle": "at random", "broadcast": "to all"}
_UNDIVIDED = (
    "nothing in this flow is divided, so only worker 0 has work: "
    "give it a divisible source, a keyed step, or rebalance() before a slow step"
)


@click.command()
@click.argument("target", metavar="FILE[:NAME]|MODULE[:NAME]")
@set_option
@click.option("--format", "form", type=click.Choice(["text", "mermaid"]), default="text", help="How to print it.")
@click.option("--chaining/--no-chaining", default=True, help="Fuse consecutive steps into one task.")
@click.option("--workers", metavar="N|auto", callback=count_of_workers, help="Show it divided among so many workers.")
@click.option("--state", metavar="DIR|URL", help="Say what a start would do with this state, or this savepoint.")
@click.option("--remote", metavar="URL", help="The same for a job that keeps its checkpoints in an object store.")
@click.option("--from-savepoint", metavar="DIR|URL", help="Start from it, if there is no checkpoint.")
@click.option("--must-exist", is_flag=True, help="Refuse to start without a checkpoint or a savepoint.")
@drop_state_option
@rewind_option
@click.option("--clean-stop", is_flag=True, help="Assume that the job stops cleanly before that start.")
def plan(
    target: str,
    form: str,
    chaining: bool,
    workers: int | Literal["auto"] | None,
    state: str | None,
    remote: str | None,
    from_savepoint: str | None,
    must_exist: bool,
    drop_state: tuple[str, ...],
    rewind_to: datetime | None,
    clean_stop: bool,
) -> None:
    """Check a flow and print its tasks, or with --state what a start would do. It runs and changes nothing.

    The steps of one task are fused, x2 is a task's parallelism, and brackets hold a side output or a routing. With
    --workers, records cross from a send step to a receive step.

    With --state, give the flags that the start will have. It exits with 1 if the start would be refused. Without
    --clean-stop it answers for a start after a kill at this moment. It unpickles what a start would load and a sample
    of the rest, but opens no source or sink and runs no migrate, so it cannot foresee their errors.
    """
    if not (has_state := (state, remote, from_savepoint) != (None, None, None)):
        refuse_without("--state DIR", {"must_exist", "drop_state", "rewind_to", "clean_stop"})
    elif form != "text":
        raise click.UsageError(f"--format {form} draws the tasks, and takes no state")
    try:
        stored = None if state is None else require_place(state, "--state")
        url = None if remote is None else require_url(remote, "--remote")
        savepoint = None if from_savepoint is None else require_place(from_savepoint, "--from-savepoint")
    except FlowError as error:
        raise click.UsageError(str(error)) from error
    except MissingExtra as error:
        raise click.ClickException(str(error)) from error
    if isinstance(stored, Path) and stored.is_file():
        raise click.UsageError(f"--state needs a directory, and {state} is a file")
    with redirect_stdout(sys.stderr):  # What the file prints as it loads is no part of the graph.
        flow = load_flow(target)
    if workers == "auto":
        from flowlet.cluster.cluster import usable_cores

        workers = usable_cores()
    try:
        if (share := Share(0, workers or 1)).workers > 1:
            refuse_embedded(graph_of(flow))
        planned = make_plan(divide(graph_of(flow), share), chaining=chaining)
        refuse_dropped_exchanges(planned, drop_state)
    except FlowError as error:
        raise click.ClickException(str(error)) from error
    if not has_state:
        click.echo("\n".join(_as_text(planned) if form == "text" else _as_mermaid(planned)))
        return
    from flowlet.cluster.forecast import Start

    from .forecast import print_forecast

    click.get_current_context().call_on_close(WorkerLog("info").withdraw)  # For the progress of a download.
    start = Start(graph_of(flow), chaining, workers, drop_state, None if rewind_to is None else epoch_ms(rewind_to))
    print_forecast(start, stored, url, savepoint, must_exist, clean_stop)


def _as_text(planned: Plan) -> Iterator[str]:
    workers = planned.graph.share.workers
    yield f"flow {printable(planned.graph.name)}" + (f" on {workers} workers" if workers > 1 else "")
    for number, head in enumerate(planned.heads, 1):
        yield _task_title(planned, number, head)
        for step in head.chain:
            inputs = ", ".join(_input(edge) for edge in step.inputs)
            yield f"  {printable(step.name)} ({step.node.kind}){inputs and f' <- {inputs}'}"
            if note := _frames_note(step):
                yield f"    {printable(note)}"
    if _undivided(planned):
        yield _UNDIVIDED


def _frames_note(step: Step) -> str:
    frames, why_rows, notes = step.frames, step.node.columnar.why_rows, []
    if step.is_source and frames.arrive:
        notes.append("reads " + ("all columns" if frames.columns is None else f"only {sorted(frames.columns)}"))
    if frames.become_rows:
        notes.append(f"makes rows, since {why_rows}")
    elif frames.arrive and step.node.columnar.frames == "if needed":
        notes.append(f"keeps its frames, but also makes rows, since {why_rows}")
    elif frames.arrive or frames.leave:
        notes.append("on frames" if frames.arrive else "makes frames of its rows")
    return "; ".join(notes)


def _input(edge: Edge) -> str:
    label = printable(_edge_label(edge))
    return printable(edge.sender.name) + (f" [{label}]" if label else "")


def _as_mermaid(planned: Plan) -> Iterator[str]:
    ids = {step: f"step{number}" for number, step in enumerate(planned.steps.values(), 1)}
    yield "flowchart LR"
    for number, head in enumerate(planned.heads, 1):
        yield f"  subgraph task{number}[{_quoted(_task_title(planned, number, head))}]"
        for step in head.chain:
            yield f"    {ids[step]}[{_quoted(': '.join(filter(None, (step.name, _frames_note(step)))))}]"
        yield "  end"
    for step in ids:
        for edge in step.inputs:
            arrow, label = "-->" if edge.chained else "-.->" if edge.crosses else "==>", _edge_label(edge)
            yield f"  {ids[edge.sender]} {arrow}{label and f'|{_quoted(label)}|'} {ids[step]}"
    if _undivided(planned):
        yield f"  note[{_quoted(_UNDIVIDED)}]"


def _undivided(planned: Plan) -> bool:
    return planned.graph.share.workers > 1 and not any(step.divided for step in planned.steps.values())


def _quoted(text: str) -> str:
    escaped = _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", text)
    return f'"{escaped}"'


def _task_title(planned: Plan, number: int, head: Step) -> str:
    title = f"task {number}" + (f" x{head.parallelism}" if head.parallelism > 1 else "")
    if planned.graph.share.workers == 1:
        return title
    return f"{title} in every worker" if head.divided else f"{title} only in worker 0"


def _edge_label(edge: Edge) -> str:
    if edge.crosses:
        partial = "" if edge.sender.node.build is Forward else " as partial results"
        return f"{_CROSSINGS.get(edge.tap.routing, 'gathered')} across workers{partial}"
    port = [] if edge.tap.port == MAIN else [edge.tap.port]
    routing = [] if edge.routing == "forward" else [f"by {edge.routing}"]
    return " ".join(port + routing)
