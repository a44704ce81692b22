"""A call for a checkpoint that cannot wait for the next interval."""

from flowlet.core.conditions import Conditions


class Demand:
    """Made by a waiting sender, a filling outbox or the state budget. All who make it share one checkpoint."""

    def __init__(self, conditions: Conditions) -> None:
        # The sources that have made it, and None for all others, which need state to be stored.
        self.makers: set[str | None] = set()
        self._conditions = conditions

    @property
    def made(self) -> bool:
        return bool(self.makers)

    def make(self, source: str | None = None) -> None:
        is_news = not self.makers
        self.makers.add(source)
        if is_news:
            self._conditions.notify()

    def meet(self) -> None:
        """A checkpoint is being cut, and serves all who have asked so far."""
        self.makers = set()
