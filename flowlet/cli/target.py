"""Loads the flow that a command names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from flowlet.api import target
from flowlet.api.arguments import VARIABLE_PREFIX, BadArguments
from flowlet.api.flow import Flow
from flowlet.core.extras import advice_on_extra
from flowlet.core.masking import mask_text

from .logs import users_traceback

_VALUES = "flowlet.set"


def _note_values(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> None:
    values = context.meta[_VALUES] = {}
    for each in given:
        name, equals, text = each.partition("=")
        if not (equals and (name := name.replace("-", "_")).isidentifier()):
            raise click.BadParameter("write NAME=VALUE")  # What was given may be a secret.
        if name in values:
            raise click.BadParameter(f"{name} is given twice. For a list, write {name}=a,b")
        values[name] = text


set_option = click.option(
    "--set",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_note_values,
    expose_value=False,
    help=f"An argument of the function that makes the flow. Repeatable.  [env var: {VARIABLE_PREFIX}<NAME>]",
)


def given_values() -> dict[str, str]:
    values: dict[str, str] = click.get_current_context().meta.get(_VALUES, {})
    return values


def arguments_for(name: str) -> dict[str, str]:
    with loading():
        return target.arguments_for(name, given_values(), os.environ)


def load_flow(name: str) -> Flow:
    with loading():
        return target.load_flow(name, arguments_for(name))


@contextmanager
def loading() -> Iterator[None]:
    try:
        yield
    except (target.NoSuchFlow, BadArguments) as error:
        raise click.UsageError(mask_text(str(error))) from error
    except target.Unloadable as error:
        assert error.__cause__ is not None
        if advice := advice_on_extra(error.__cause__):
            raise click.ClickException(mask_text(f"{error.where} could not be loaded: {advice}")) from error.__cause__
        problem = users_traceback(error.__cause__) or error.problem  # It may quote the flow's source.
        raise click.ClickException(mask_text(f"{error.where} could not be loaded:\n{problem}")) from error.__cause__
