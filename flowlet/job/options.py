"""A job's options, and the mistakes that can be made with them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from flowlet.checkpoint.options import Checkpoints
from flowlet.core.errors import FlowError, brief

from .restart import Restart

if TYPE_CHECKING:
    from flowlet.observe.reporter import Reporter


class JobOptions(TypedDict, total=False):
    checkpoints: Checkpoints | None
    restart: Restart | None
    from_savepoint: str | Path | None
    drop_state: Collection[str]
    batch_size: int
    capacity: int
    chaining: bool
    reporters: "Sequence[Reporter]"


def check_recovery_options(checkpoints: object, restart: object, from_savepoint: object, drop_state: object) -> None:
    if not isinstance(checkpoints, Checkpoints | None):
        raise FlowError(f"checkpoints must be Checkpoints(directory), not {brief(checkpoints)}")
    if not isinstance(restart, Restart | None):
        raise FlowError(f"restart must be Restart(attempts), not {brief(restart)}")
    if checkpoints is None and (restart is not None or from_savepoint is not None):
        option = "restart" if restart is not None else "from_savepoint"
        raise FlowError(f"{option} needs somewhere to keep state: add checkpoints=Checkpoints(directory)")
    if isinstance(drop_state, str):
        raise FlowError(f"drop_state is a list of step names: write drop_state=[{drop_state!r}]")
