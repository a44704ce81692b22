"""A call for a checkpoint that cannot wait for the interval."""

from flowlet.core.conditions import Conditions


class Demand:
    """Made by a waiting sender, a filling outbox or the state budget. All who make it share one checkpoint."""

    def __init__(self, conditions: Conditions) -> None:
        self.made = False
        self._conditions = conditions

    def make(self) -> None:
        if not self.made:
            self.made = True
            self._conditions.notify()

    def meet(self) -> None:
        """A checkpoint is being cut, and serves all who have asked so far."""
        self.made = False
