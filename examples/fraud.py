"""Finds card fraud: a tiny payment that tests a stolen card, and soon after it a large one.

The rules arrive on a stream of their own, so they can change while the job runs. Try it: python examples/fraud.py
"""

import asyncio
from collections.abc import MutableMapping
from dataclasses import dataclass

from flowlet import EventTime, Flow, ProcessContext, Timer
from flowlet.connectors.memory import IterableSource, ListSink


@dataclass(frozen=True)
class Payment:
    card: str
    at_ms: int
    amount: float


@dataclass(frozen=True)
class Rule:
    name: str
    probe_below: float
    strike_above: float
    within_seconds: float
    active: bool = True


@dataclass(frozen=True)
class Alert:
    rule: str
    probe: Payment
    strike: Payment


class ProbeThenStrike:
    def on_broadcast(self, rule: Rule, rules: MutableMapping[str, Rule]) -> None:
        if rule.active:
            rules[rule.name] = rule
        else:
            rules.pop(rule.name, None)

    def on_record(self, payment: Payment, ctx: ProcessContext[str, Alert]) -> None:
        probes = ctx.map("probes")  # This card's latest probe, by rule.
        for rule in ctx.broadcast.values():
            probe = probes.get(rule.name)
            if payment.amount < rule.probe_below and (probe is None or probe.at_ms <= payment.at_ms):
                probes[rule.name] = payment
                ctx.set_timer(after=rule.within_seconds, tag=rule.name)
            # The timer waits for the watermark, which lags, so the times are compared as well.
            elif probe and payment.amount > rule.strike_above and _within(probe, payment, rule):
                ctx.emit(Alert(rule.name, probe, payment))
                del probes[rule.name]
                ctx.cancel_timer(rule.name)

    def on_timer(self, timer: Timer, ctx: ProcessContext[str, Alert]) -> None:
        del ctx.map("probes")[timer.tag]


def _within(probe: Payment, strike: Payment, rule: Rule) -> bool:
    return 0 <= strike.at_ms - probe.at_ms < rule.within_seconds * 1000


RULES = [Rule("card test", probe_below=1, strike_above=500, within_seconds=60)]
PAYMENTS = [
    Payment("stolen", 0, 0.10),
    Payment("honest", 5_000, 0.50),
    Payment("stolen", 20_000, 900),
    Payment("honest", 600_000, 1_200),
]

alerts: ListSink[Alert] = ListSink()
flow = Flow("fraud")
rules = flow.source(IterableSource(RULES), name="rules", preload=True)
payments = flow.source(IterableSource(PAYMENTS), name="payments", time=EventTime("at_ms", unit="ms", delay=5))
(
    payments.key_by(lambda payment: payment.card)
    .connect(rules.broadcast())
    .process(ProbeThenStrike(), name="detect", parallelism=2)
    .sink(alerts, name="alerts")
)

if __name__ == "__main__":
    asyncio.run(flow.run())
    for alert in alerts.items:
        print(f"{alert.rule}: card {alert.strike.card} paid {alert.probe.amount:.2f}, then {alert.strike.amount:.2f}")
