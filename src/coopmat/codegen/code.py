"""What a writer produces, and the names in it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coopmat import ir


class Registers(NamedTuple):
    """What the assembler made of one thread's values."""

    used: int
    # The bytes that the code stores because they did not fit, and the most instructions that move such bytes in any one
    # innermost loop.
    spilled_bytes: int
    inner_loop_spills: int


@dataclass(frozen=True)
class Code:
    # The IR as it was written. Its buffers, parameters and tensor maps are what the launcher must supply.
    kernel: ir.Kernel
    entry_point: str
    # Empty where the language has no text.
    source: str
    # A cubin, SPIR-V or machine code; None where only the target's own tools can make one.
    binary: bytes | None = None
    # Whatever else a host needs in order to launch it, as JSON.
    details: dict[str, Any] = field(default_factory=dict)
    # None where a driver, or the target's own tools, assign them.
    registers: Registers | None = None


def _stem(name: str) -> str:
    stem = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")[:40].rstrip("_")
    return stem if re.match("(?!gl(_|$))[a-z]", stem) else f"x{stem}"


def entry_point(kernel: ir.Kernel) -> str:
    return f"{_stem(kernel.name)}_kernel"


class Names:
    """Identifiers that recall the Python name. Each ends in its own number, so none is a keyword or repeats."""

    def __init__(self) -> None:
        self._count = 0

    def fresh(self, hint: str = "") -> str:
        self._count += 1
        return f"{_stem(hint)}_{self._count}" if hint else f"v{self._count}"
