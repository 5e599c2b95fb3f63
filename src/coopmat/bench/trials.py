"""What every suite is made of."""

from __future__ import annotations

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coopmat.runtime import Device

ROUNDS = 9

Call = Callable[[], object]
# Runs some calls once, and gives the seconds for each.
Timer = Callable[[], float]


@dataclass(frozen=True)
class Result:
    case: str
    # Medians, for one call.
    seconds: float
    peer: str
    peer_seconds: float
    # What a call does, in operations or bytes, and the unit of a rate of 10^12 of those a second.
    work: float = 0
    unit: str = ""
    # What ran, and anything else that was measured beside it.
    note: str = ""
    # Results of one group are summarized together.
    group: str = ""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


class Trial(ABC):
    """One line of a suite. Its `str` is its name."""

    @abstractmethod
    def measure(self, device: Device) -> Result:
        """Checks our result, then times it. It raises `UnavailableError` if the device cannot run it."""


def device_timer(calls: Sequence[Call], device: Device) -> Timer:
    """By the device's own clock."""
    return lambda: device._time(lambda _: [call() for call in calls]) / len(calls)


def race(*timers: Timer, rounds: int = ROUNDS) -> list[float]:
    """Each one's median. Turns alternate, and so does who goes first, since clocks sag under load."""
    times: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds):
        for timer, own in list(zip(timers, times, strict=True))[:: 1 if turn % 2 else -1]:
            own.append(timer())
    return [statistics.median(own) for own in times]
