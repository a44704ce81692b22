"""How a job and its steps are set up."""

from dataclasses import asdict

from flowlet.core.connector import learn_settings
from flowlet.core.event_time import EventTime
from flowlet.core.masking import mask_settings
from flowlet.job.job import Job
from flowlet.plan.planner import Step

from .figures import Json, pick
from .ids import to_id


def configuration(job: Job) -> Json:
    restart = job._restart
    options = {
        **pick(job._environment, "batch_size", "capacity"),
        "chaining": job._plan.chaining,
        "checkpoints": job._checkpoints and asdict(job._checkpoints),
        "restart": restart
        and {"attempts": restart._attempts, "backoff": restart._backoff, "reset_after": restart._reset_after},
        "from_savepoint": job._from_savepoint,
        "drop_state": job._drop_state,
    }
    return {"job": mask_settings(options), "steps": [_step(job, step) for step in job._plan.steps.values()]}


def _step(job: Job, step: Step) -> Json:
    node = step.node
    settings = {"parallelism": step.parallelism, **pick(node, "chain", "on_error"), **node.definition}
    if node.connector is not None:
        settings["connector"] = type(node.connector).__name__
    if isinstance(node.time, EventTime):
        time = node.time
        limits = {
            "delay_ms": time._delay_ms,
            "idle_after_ms": time._idle_after_ms,
            "max_future_ms": time._max_future_ms,
        }
        settings["event_time"] = limits
    if node.retry is not None:
        settings["retry"] = {"attempts": node.retry._attempts, "backoff": node.retry._backoff}
    return {
        "id": to_id(step.name),
        **pick(node, "name", "kind"),
        "settings": mask_settings(settings),
        "connector": None if node.connector is None else mask_settings(learn_settings(job, node.connector)),
    }
