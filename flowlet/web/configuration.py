"""How a job and its steps are set up. Options go by the names that the user wrote, and durations are in seconds."""

from datetime import tzinfo

from flowlet.agg.aggregation import Aggregation
from flowlet.core.connector import learn_settings
from flowlet.core.event_time import EventTime, IngestionTime, rules_of
from flowlet.core.frame import is_expression
from flowlet.core.masking import mask_settings
from flowlet.core.retry import Retry, errors_of, policy_of
from flowlet.core.selectors import FieldPath
from flowlet.core.ttl import TTL
from flowlet.job.control import JobControl
from flowlet.observe.folding import users_steps
from flowlet.operators.stored_values import MIGRATING_KINDS
from flowlet.plan.graph import Node
from flowlet.plan.planner import Step
from flowlet.triggers import Trigger
from flowlet.windows import Assigner, zone_finder

from .figures import Json, pick
from .responses import to_id


def configuration(job: JobControl) -> Json:
    steps = [_step(job, step) for step in users_steps(job.plan).values()]
    return {"job": mask_settings(job.settings.describe() | pick(job.plan.graph, "log_records")), "steps": steps}


def _step(job: JobControl, step: Step) -> Json:
    node = step.node
    connector: Json = {} if node.connector is None else {"connector": type(node.connector).__name__}
    common = {"parallelism": node.deals_to or step.parallelism} | pick(node, "chain", "on_error")
    options = connector | node.options | common | (pick(node, "migrate") if node.kind in MIGRATING_KINDS else {})
    return {
        "id": to_id(step.name),
        **pick(node, "name", "kind"),
        "options": mask_settings(_plain(options)),
        "settings": mask_settings(common | _settings(node) | connector),
        "connector": None if node.connector is None else mask_settings(learn_settings(job, node.connector)),
    }


def _settings(node: Node) -> Json:
    """The page shows the options. These are in the shape that programs have been given, with milliseconds."""
    settings = dict(node.definition)
    if isinstance(node.time, EventTime):
        settings["event_time"] = pick(rules_of(node.time), "delay_ms", "idle_after_ms", "max_future_ms")
    if isinstance(retry := node.options.get("retry"), Retry):
        settings["retry"] = policy_of(retry)
    return settings


def _plain(value: object) -> object:
    """Opens flowlet's own objects. Those of the user's are left to `mask_settings`, which shows only their type."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Aggregation):
        parts = value.describe()
        return {"type": parts.pop("aggregator"), **parts}
    if isinstance(value, FieldPath | tzinfo) or is_expression(value):
        return str(value)
    if (arguments := _arguments(value)) is None:
        return value
    in_seconds = {
        name.removesuffix("_ms"): item / 1000 if name.endswith("_ms") and item is not None else item
        for name, item in arguments.items()
    }
    return _plain({"type": type(value).__name__, **in_seconds})


def _arguments(value: object) -> Json | None:
    if isinstance(value, EventTime):
        rules = rules_of(value)
        return {
            "fn": rules.selector and rules.selector.definition,
            **pick(rules, "unit", "delay_ms", "idle_after_ms", "max_future_ms", "tz"),
            "when_all_idle": "advance" if rules.advances_when_idle else "hold",
            "format": rules.format and rules.format.format,
        }
    if isinstance(value, Retry):
        return {**policy_of(value), "on": errors_of(value)}
    if isinstance(value, TTL):
        return pick(value, "duration", "time", "refresh")
    if isinstance(value, Assigner | Trigger | IngestionTime):
        public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        return public | ({"tz": finder} if isinstance(value, Assigner) and (finder := zone_finder(value)) else {})
    return None
