"""LLVM's IR, compiled by llvmlite to an object file.

The entry point is `void (void *arguments, void *scratch, int64_t first, int64_t last)`. It runs the workgroups
from `first` up to `last`, numbered with x fastest. `docs/export.md` describes the two blocks of memory.
"""

from __future__ import annotations

from coopmat import ir
from coopmat.codegen.code import Code, entry_point
from coopmat.codegen.llvm import toolchain
from coopmat.codegen.llvm.module import Module, argument_format
from coopmat.targets.cpu import instruction_set


def generate(kernel: ir.Kernel) -> Code:
    module = Module(kernel)
    source = module.source()
    details = {"argument_format": argument_format(kernel), "scratch_bytes": module.scratch_bytes}
    binary = toolchain.object_code(source, instruction_set(kernel.target))
    return Code(kernel, entry_point(kernel), source, binary, details)


def assembly(code: Code) -> str:
    return toolchain.assembly(code.source, instruction_set(code.kernel.target))
