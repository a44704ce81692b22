"""The `flowlet` command. Each subcommand has a file of its own."""

import click

from .doctor import doctor
from .plan import plan
from .run import run
from .state import state

__all__ = ["main"]


@click.group(
    commands=[run, plan, state, doctor], context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="flowlet-dataflow", prog_name="flowlet")
def main() -> None:
    """Run and inspect flowlet dataflows."""
