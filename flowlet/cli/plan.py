"""`flowlet plan`."""

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Literal

import click

from flowlet.core.errors import FlowError
from flowlet.core.share import Share
from flowlet.operators.outputs import MAIN
from flowlet.operators.stateless import Forward
from flowlet.plan.division import divide, refuse_embedded
from flowlet.plan.graph import graph_of
from flowlet.plan.planner import Edge, Plan, Step, make_plan

from .run import count_of_workers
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
def plan(target: str, form: str, chaining: bool, workers: int | Literal["auto"] | None) -> None:
    """Check a flow and print its tasks, without running it."""
    with redirect_stdout(sys.stderr):  # What the file prints as it loads is no part of the graph.
        flow = load_flow(target)
    if workers == "auto":
        from flowlet.cluster.cluster import usable_cores

        workers = usable_cores()
    try:
        if (share := Share(0, workers or 1)).workers > 1:
            refuse_embedded(graph_of(flow))
        planned = make_plan(divide(graph_of(flow), share), chaining=chaining)
    except FlowError as error:
        raise click.ClickException(str(error)) from error
    click.echo("\n".join(_as_text(planned) if form == "text" else _as_mermaid(planned)))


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
