"""Generated code, with all that another host needs in order to launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from coopmat import codegen, ir


@dataclass(frozen=True, repr=False)
class CompiledKernel:
    """A kernel's code for one target."""

    source: str
    binary: bytes | None
    metadata: dict[str, Any]
    # The intermediate representation, as text to read.
    ir: str


def compile_kernel(kernel: ir.Kernel) -> CompiledKernel:
    code = codegen.generate(kernel)
    metadata = {
        "target": kernel.target.name,
        "entry_point": code.entry_point,
        "workgroup_size": kernel.geometry.threads,
        "shared_bytes": code.kernel.shared_bytes,
        **code.details,
    }
    return CompiledKernel(code.source, code.binary, metadata, ir.format_kernel(code.kernel))
