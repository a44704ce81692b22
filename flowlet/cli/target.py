"""Loads the flow that a command names."""

import click

from flowlet.api import target
from flowlet.api.flow import Flow

from .logs import users_traceback


def load_flow(name: str) -> Flow:
    try:
        return target.load_flow(name)
    except target.NoSuchFlow as error:
        raise click.UsageError(str(error)) from error
    except target.Unloadable as error:
        assert error.__cause__ is not None
        problem = users_traceback(error.__cause__) or error.problem
        raise click.ClickException(f"{error.where} could not be loaded:\n{problem}") from error.__cause__
