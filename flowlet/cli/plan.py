"""`flowlet plan`."""

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

import click

from flowlet.core.errors import FlowError
from flowlet.operators.outputs import MAIN
from flowlet.plan.graph import graph_of
from flowlet.plan.planner import Edge, Plan, Step, make_plan

from .summary import printable
from .target import load_flow

# All that Mermaid, or the Markdown and HTML in its labels, could take for syntax. Inside a word, - and _ are not.
_MERMAID_SYNTAX = re.compile(r"[^\w -]|(?<![^\W_])[_-]|[_-](?![^\W_])")


@click.command()
@click.argument("target", metavar="FILE[:NAME]|MODULE[:NAME]")
@click.option("--format", "form", type=click.Choice(["text", "mermaid"]), default="text", help="How to print it.")
@click.option("--chaining/--no-chaining", default=True, help="Fuse consecutive steps into one task.")
def plan(target: str, form: str, chaining: bool) -> None:
    """Check a flow and print its tasks, without running it."""
    with redirect_stdout(sys.stderr):  # What the file prints as it loads is no part of the graph.
        flow = load_flow(target)
    try:
        planned = make_plan(graph_of(flow), chaining=chaining)
    except FlowError as error:
        raise click.ClickException(str(error)) from error
    click.echo("\n".join(_as_text(planned) if form == "text" else _as_mermaid(planned)))


def _as_text(planned: Plan) -> Iterator[str]:
    yield f"flow {printable(planned.graph.name)}"
    for number, head in enumerate(planned.heads, 1):
        yield _task_title(number, head)
        for step in head.chain:
            inputs = ", ".join(_input(edge) for edge in step.inputs)
            yield f"  {printable(step.name)} ({step.node.kind}){inputs and f' <- {inputs}'}"


def _input(edge: Edge) -> str:
    label = printable(_edge_label(edge))
    return printable(edge.sender.name) + (f" [{label}]" if label else "")


def _as_mermaid(planned: Plan) -> Iterator[str]:
    ids = {step: f"step{number}" for number, step in enumerate(planned.steps.values(), 1)}
    yield "flowchart LR"
    for number, head in enumerate(planned.heads, 1):
        yield f"  subgraph task{number}[{_quoted(_task_title(number, head))}]"
        for step in head.chain:
            yield f"    {ids[step]}[{_quoted(step.name)}]"
        yield "  end"
    for step in ids:
        for edge in step.inputs:
            arrow, label = "-->" if edge.chained else "==>", _edge_label(edge)
            yield f"  {ids[edge.sender]} {arrow}{label and f'|{_quoted(label)}|'} {ids[step]}"


def _quoted(text: str) -> str:
    escaped = _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", text)
    return f'"{escaped}"'


def _task_title(number: int, head: Step) -> str:
    return f"task {number}" + (f" x{head.parallelism}" if head.parallelism > 1 else "")


def _edge_label(edge: Edge) -> str:
    port = [] if edge.tap.port == MAIN else [edge.tap.port]
    routing = [] if edge.routing == "forward" else [f"by {edge.routing}"]
    return " ".join(port + routing)
