"""What a kernel takes of the hardware, and how it was laid out."""

from __future__ import annotations

from dataclasses import dataclass

from coopmat.codegen import Code


@dataclass(frozen=True, repr=False)
class Report:
    """`registers` and `spills` (bytes) are a thread's. They are known only for CUDA, and otherwise None."""

    registers: int | None
    spills: int | None
    shared_bytes: int
    threads: int
    # Each block's route and why, and whatever else was decided while tracing.
    notes: tuple[str, ...]
    _title: str
    _shared_limit: int
    _inner_loop_spills: int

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
        return "\n  ".join([self._title, *lines])


def report_of(code: Code) -> Report:
    kernel, target = code.kernel, code.kernel.target
    count, spills, inner = code.registers or (None, None, 0)
    title = f"{kernel.name} for {target.name}"
    return Report(
        count, spills, kernel.shared_bytes, kernel.geometry.threads, kernel.notes, title, target.max_shared_bytes, inner
    )
