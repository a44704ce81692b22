"""How a job and its steps are set up."""

from flowlet.core.connector import learn_settings
from flowlet.core.event_time import EventTime, rules_of
from flowlet.core.masking import mask_settings
from flowlet.core.retry import policy_of
from flowlet.job.control import JobControl
from flowlet.observe.folding import users_steps
from flowlet.plan.planner import Step

from .figures import Json, pick
from .responses import to_id


def configuration(job: JobControl) -> Json:
    steps = [_step(job, step) for step in users_steps(job.plan).values()]
    return {"job": mask_settings(job.settings.describe()), "steps": steps}


def _step(job: JobControl, step: Step) -> Json:
    node = step.node
    settings = {"parallelism": step.parallelism, **pick(node, "chain", "on_error"), **node.definition}
    if node.connector is not None:
        settings["connector"] = type(node.connector).__name__
    if isinstance(node.time, EventTime):
        settings["event_time"] = pick(rules_of(node.time), "delay_ms", "idle_after_ms", "max_future_ms")
    if node.retry is not None:
        settings["retry"] = policy_of(node.retry)
    return {
        "id": to_id(step.name),
        **pick(node, "name", "kind"),
        "settings": mask_settings(settings),
        "connector": None if node.connector is None else mask_settings(learn_settings(job, node.connector)),
    }
