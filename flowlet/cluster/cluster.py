"""The handle of a flow that runs on several workers."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from flowlet.api.target import Target
from flowlet.core.errors import FlowError, brief
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.options import require_count
from flowlet.job.job import Job, JobOptions
from flowlet.job.options import JobSettings

from .launcher import Launcher
from .processes import Processes
from .supervisor import ClusterSupervisor
from .worker import HostedWorker

_DEFAULTS = {name: each.default for name, each in inspect.signature(Job).parameters.items() if name != "flow"}


class Cluster(Job):
    """Runs a flow inside `async with`, on `workers` processes of this machine, or with `ray` on actors at that address.

    `target` is "FILE[:NAME]" or "MODULE[:NAME]", since every worker loads the flow itself. `workers` is at most 128,
    and "auto" takes the usable cores. It has the options and the methods of Job. State that was stored by another
    number of workers is rescaled at the start. If the target is a function, each worker calls it with `arguments`, and
    its annotations convert those that are text.
    """

    def __init__(
        self,
        target: str,
        workers: int | Literal["auto"] = 4,
        ray: str | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        **options: Unpack[JobOptions],
    ) -> None:
        if not isinstance(target, str):
            raise FlowError(f"each worker loads the flow, so give its name, such as 'job.py:flow', not {brief(target)}")
        if unknown := options.keys() - _DEFAULTS.keys():
            raise TypeError(f"Cluster has no option {min(unknown)!r}")
        given: dict[str, Any] = _DEFAULTS | options
        reporters, settings = given.pop("reporters"), JobSettings(**given)
        if settings.shared:
            raise FlowError("a shared job runs in one process at a time: leave out either shared or the workers")
        remote = settings.checkpoints and settings.checkpoints.remote
        if not isinstance(remote, str | None):
            raise FlowError("a Cluster's remote must be a URL, since each worker opens it by itself")
        if ray is not None and workers == "auto":
            raise FlowError("workers='auto' counts the cores of this machine: on Ray, give a number")
        if ray is not None and settings.checkpoints is not None and remote is None:
            raise FlowError("on Ray a worker may restart on another machine, so its checkpoints need a remote")
        count = usable_cores() if workers == "auto" else require_count(workers, "workers", most=KEY_GROUPS)
        load, launcher = Target(target, {} if arguments is None else arguments), _launcher(ray)
        self._supervisor = ClusterSupervisor(load, count, launcher, settings, reporters, local=ray is None)
        self.name = self._supervisor.name


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, KEY_GROUPS)


def _launcher(ray: str | None) -> Launcher:
    if ray is None:
        return Processes(HostedWorker)
    from .ray import RayActors

    return RayActors(HostedWorker, ray)
