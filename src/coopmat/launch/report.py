"""What a kernel takes of the hardware, and how it was laid out."""

from __future__ import annotations

from dataclasses import dataclass

from coopmat import runtime
from coopmat.codegen import Code
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.runtime.program import Statistics


@dataclass(frozen=True, repr=False)
class Report:
    """`registers` and `spills` (bytes) are a thread's. They are None unless a compiler or driver tells."""

    registers: int | None
    spills: int | None
    shared_bytes: int
    threads: int
    # Each block's route and why, and whatever else was decided while tracing.
    notes: tuple[str, ...]
    _title: str
    _shared_limit: int
    _inner_loop_spills: int
    # A driver's figures, under its own names.
    _statistics: tuple[tuple[str, float], ...] = ()

    def __repr__(self) -> str:
        spills = f"{self.spills:,} bytes" if self.spills else "none"
        if self._inner_loop_spills:
            spills += f", moved by {self._inner_loop_spills} instructions of an inner loop"
        rows = {
            "registers": "not known for this target" if self.registers is None else str(self.registers),
            "spills": "not known for this target" if self.spills is None else spills,
            "shared": f"{self.shared_bytes:,} of {self._shared_limit:,} bytes",
            "threads": str(self.threads),
        }
        lines = [*(f"{name:11}{text}" for name, text in rows.items()), *self.notes]
        lines += [f"driver     {name}: {value}" for name, value in self._statistics]
        return "\n  ".join([self._title, *lines])


def _from_the_driver(code: Code) -> Statistics:
    """A real device's target has that device's name, which has a number in it."""
    target = code.kernel.target
    try:
        device = runtime.device(target.name) if target.name.partition(":")[2].isdecimal() else None
    except (InvalidConfigError, UnavailableError):  # the target came from another machine, or was named by hand
        device = None
    if device is None or device.target != target:
        return Statistics()
    return device._load(runtime.Origin(lambda: code.kernel)).statistics()


def report_of(code: Code) -> Report:
    kernel, target, told = code.kernel, code.kernel.target, _from_the_driver(code)
    count, spills, inner = code.registers or (told.registers, told.spills, 0)
    title, limit = f"{kernel.name} for {target.name}", target.max_shared_bytes
    return Report(
        count, spills, kernel.shared_bytes, kernel.geometry.threads, kernel.notes, title, limit, inner, told.figures
    )
