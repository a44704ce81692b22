"""A key that has far more than its share of a step's records."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from flowlet.core.errors import brief
from flowlet.core.status import Finding
from flowlet.plan.graph import RECEIVE
from flowlet.plan.planner import Step

from .case import Case, Harm, Ranked
from .wording import percent

_KEYING = ("key_by", RECEIVE)
_BEATS = 5
_FEWEST_SAMPLED = 100
_HOT_SHARE = 0.25
# Among three keys, a third is nothing unusual.
_TIMES_THE_OTHERS = 3


class TopKey(NamedTuple):
    key: str
    share: float
    next_share: float
    distinct: int
    sampled: int

    @property
    def hot(self) -> bool:
        others = (1 - self.share) / max(1, self.distinct - 1)
        return self.share >= max(_HOT_SHARE, _TIMES_THE_OTHERS * others)

    @property
    def claim(self) -> str:
        return f"the hot key {self.key} has {percent(self.share)} of its records"

    @property
    def evidence(self) -> str:
        rest = f"the next has {percent(self.next_share)}" if self.distinct > 1 else "there is no other"
        return f"In a sample of {self.sampled:,} recent records, {self.key} has {percent(self.share)}, and {rest}."


def top_key(case: Case, step: str) -> TopKey | None:
    """The most frequent key of the input that has the greatest such share."""
    found = []
    for keying in _keying_steps(case.steps[step]):
        samples = [stats.keys for stats in case.stats(keying) if stats.keys is not None]
        if (sampled := sum(map(len, samples))) >= _FEWEST_SAMPLED:
            records: Counter[Any] = Counter()
            for sample in samples:
                records.update(sample.records_by_key())
            (key, most), (_, second), *_ = [*records.most_common(2), (None, 0)]
            found.append(TopKey(brief(key), most / records.total(), second / records.total(), len(records), sampled))
    return max(found, key=lambda top: top.share, default=None)


def _keying_steps(step: Step) -> Iterator[str]:
    for edge in step.inputs:
        if edge.tap.keyed:
            yield from [edge.sender.name] if edge.sender.node.kind == "key_by" else _keying_steps(edge.sender)


def skewed_steps(case: Case, blamed: set[str]) -> Iterator[Ranked]:
    """On one core, a frequent key is no fault in itself. It is one where it defeats a step's parallelism."""
    span = case.last(_BEATS)
    for name, step in case.steps.items():
        # Later steps only inherit the skew.
        if step.parallelism == 1 or name in blamed or all(e.sender.node.kind not in _KEYING for e in step.inputs):
            continue
        shares = [rates.records_in / (span.rates[name].records_in or 1) for rates in span.rates[name].subtasks]
        fair = 1 / step.parallelism
        if max(shares) < fair + (1 - fair) / 4 or (top := top_key(case, name)) is None or not top.hot:
            continue
        load = (
            f"Subtask {shares.index(max(shares))} of {step.parallelism} got {percent(max(shares))} of the records, "
            f"where {percent(fair)} would be even."
        )
        yield Harm.WASTES, Finding(name, top.claim, f"{top.evidence} {load}", SPLIT_THE_KEY)


SPLIT_THE_KEY = (
    "No parallelism= divides one key. Filter it out if it stands for a missing value, or key_by something "
    "finer, such as (key, id % 16), and combine the parts in a later step."
)
