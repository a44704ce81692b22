"""`ApproxCountDistinct`, which needs an extra. Values come again after the kill, and must be known by their tokens."""

from datetime import date

from flowlet import EventTime, agg, windows

from .parts import Base, Script

# By key: ints, texts and digests as tokens, and so many of all three that they make a sketch.
VALUES = {
    "tokens": [0, 2**63 - 1, "a", "x" * 40, -1, 2**63, "", "x" * 41, "zoë", 1.5, (1, "a"), date(2024, 1, 1)],
    "sketch": [(number, f"text {number}", (number,))[number % 3] for number in range(150)],
}
ROUND = [(key, value) for key, values in VALUES.items() for value in values]
COLD = [(f"cold {key}", value) for key, value in ROUND]
ONCE = [(key, f"once {number}") for key in ("tokens", "sketch", "cold tokens", "cold sketch") for number in range(9)]
RECORDS = [*ONCE, *COLD, *ROUND, *COLD, *ROUND, ("tokens", "new"), ("sketch", "new")]


class Program(Base):
    def __init__(self, folder):
        super().__init__(folder)
        self.source = Script(RECORDS)
        values = self.flow.source(self.source, time=EventTime(lambda pair: 0, unit="s", delay=1), name="values")
        keyed = values.key_by(0, name="keyed")
        rows = values.key_by(lambda pair: pair, name="pairs").aggregate(agg.Count(), name="rows")
        groups = rows.group_by(lambda row: row.key[0], name="grouping")
        grouped = groups.aggregate(agg.ApproxCountDistinct(lambda row: (row.key[1], row.value)), name="groups")
        self.publish(
            {
                "running": keyed.aggregate(agg.ApproxCountDistinct(1), name="running").changes(),
                "window": keyed.window(windows.Tumbling(10)).aggregate(agg.ApproxCountDistinct(1), name="window"),
                "groups": grouped.changes(),
            }
        )

    async def leave(self):
        spilled = len(ONCE) + len(COLD)
        await self.leave_in_stages(self.source, spilled, spilled + 20, spilled + len(ROUND) - 30)
