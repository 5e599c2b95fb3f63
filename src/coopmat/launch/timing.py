"""Times work on a device."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from time import perf_counter

from coopmat import runtime
from coopmat.errors import OperandTypeError
from coopmat.launch.placement import current_stream
from coopmat.runtime import Device, recording

_ROUNDS, _LEAST_ROUNDS = 9, 3
# A round repeats a short call until it lasts this long, since a lone one would be timed mostly by its start and end.
_ROUND_SECONDS, _MOST_CALLS = 2e-3, 200
# After this long, a slow call has been timed often enough.
_PATIENCE_SECONDS = 1.0


def time(function: Callable[[], object], device: str | Device | None = None) -> float:
    """The seconds that one call of `function()` keeps the device busy, by the device's own clock.

    It is the median of several rounds of calls, after one that compiles whatever they need.
    """
    if not callable(function):
        raise OperandTypeError(f"`time` takes a function to call, such as a lambda, not {type(function).__name__}")
    recording.refuse("time anything")
    chosen = runtime.device(device)
    function()
    chosen.synchronize()
    start = perf_counter()
    function()
    host_seconds, stream = perf_counter() - start, current_stream(chosen)

    def measure(calls: int) -> float:
        def work() -> None:
            for _ in range(calls):
                function()

        return chosen._clock(work, stream, host_seconds * calls) / calls

    count = min(math.ceil(_ROUND_SECONDS / max(measure(1), host_seconds, 1e-9)), _MOST_CALLS)
    times: list[float] = []
    while len(times) < (_ROUNDS if perf_counter() - start < _PATIENCE_SECONDS else _LEAST_ROUNDS):
        times.append(measure(count))
    return statistics.median(times)
