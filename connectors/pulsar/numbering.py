"""The sequence ids of a sink's batches, and whether the broker's last ones fit the job's state."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from flowlet import MarkerError, connector_log

from ..markers import takes_over, to_take_over

NONE = -1
# Taking over begins a new era, so that no other copy of the state can take what follows for its own batches.
_ERA = 1 << 40

Position = dict[str, tuple[int, int]]
"""For each partition, the next sequence id and the last that the broker should have. Its shape is fixed for good."""


@dataclass
class Sequence:
    next: int = 0
    """Of the present transaction's first batch."""
    confirmed: int = NONE
    """The broker's last id after the transactions before it."""
    held: int = NONE
    """The broker's last id now. Batches up to it are not sent again."""
    tried: int = NONE


class Numbering:
    def __init__(self, position: Position | None, take_over: bool | str, worker: int = 0) -> None:
        self.sequences = {name: Sequence(*ids) for name, ids in (position or {}).items()}
        self._fresh = position is None
        self._take_over = take_over
        self._worker = worker
        self._met: set[str] = set()

    @property
    def position(self) -> Position:
        return {name: (each.next, each.confirmed) for name, each in self.sequences.items()}

    @property
    def held(self) -> dict[str, int]:
        return {name: self.sequences[name].held for name in sorted(self._met)}

    def meet(self, lasts: Mapping[str, int]) -> None:
        """Takes the last ids that the broker reports to new producers."""
        known = self._met & lasts.keys()
        for name in known:
            self._meet_again(name, lasts[name])
        new = {name: self.sequences.setdefault(name, Sequence()) for name in lasts if name not in known}
        for name, sequence in new.items():
            sequence.held = lasts[name]
        self._met |= new.keys()
        if not known and takes_over(self._take_over, self._fingerprint()):
            self._take_over = True
        for name, sequence in new.items():
            # Batches beyond the position can be stored output that went out just before a crash. `admit` finds out.
            explicable = sequence.held >= sequence.next and sequence.held // _ERA == sequence.next // _ERA
            if sequence.held in (NONE, sequence.confirmed) or (explicable and not self._fresh):
                continue
            if self._fresh:
                cause = "was the state wiped, or does another job have the same flow and step names?"
            elif sequence.held < sequence.confirmed:
                cause = "was the topic restored?"
            else:
                cause = "was an older copy of the state restored?"
            self._begin_era(name, cause)

    def admit(self, found: Mapping[str, int], stored: bool) -> None:
        """Checks a transaction. `found` is `held` from before its records existed. `stored` is by another run."""
        for name in sorted(self._met):
            sequence = self.sequences[name]
            if found.get(name, NONE) >= sequence.next:
                self._begin_era(name, "was an older copy of the state restored, or has a copy of the job been running?")
            elif sequence.held == NONE != sequence.confirmed:
                if stored:
                    self._object(
                        f"Pulsar has forgotten this sink's sequence ids for {name}, as it does after hours without "
                        "the job, so it cannot tell whether the output that is stored in the state was published."
                    )
                sequence.confirmed = NONE

    def confirm(self, batches: Mapping[str, int]) -> None:
        for name, count in batches.items():
            sequence = self.sequences[name]
            sequence.next += count
            sequence.confirmed = sequence.next - 1

    def _meet_again(self, name: str, last: int) -> None:
        sequence = self.sequences[name]
        if last > max(sequence.held, sequence.tried):
            raise MarkerError(f"this job is fenced: another producer has published to {name} under its name")
        if last < sequence.held and (last != NONE or sequence.tried > sequence.held):
            raise MarkerError(f"Pulsar has lost this sink's last sequence id for {name}: was the topic replaced?")
        sequence.held = max(sequence.held, last)

    def _begin_era(self, name: str, cause: str) -> None:
        sequence = self.sequences[name]
        self._object(f"this sink's last sequence id in {name}, {sequence.held}, does not fit the job's state: {cause}")
        sequence.next = (max(sequence.held, sequence.next) // _ERA + 1) * _ERA
        sequence.confirmed = sequence.held

    def _object(self, problem: str) -> None:
        if self._take_over is not True:
            raise MarkerError(
                f"{problem} To publish from this state all the same, which can repeat results, "
                f"pass take_over={to_take_over(self._take_over, self._fingerprint(), self._worker)!r} to PulsarSink"
            )
        connector_log.warning("%s Taking over", problem)

    def _fingerprint(self) -> str:
        held = [(name, last) for name, last in self.held.items() if last != NONE]
        return hashlib.sha256(repr(held).encode()).hexdigest()[:12] if held else "none"
