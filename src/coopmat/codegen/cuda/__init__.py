"""CUDA C++ with inline PTX, compiled by NVRTC. It needs no headers, driver or toolkit."""

from __future__ import annotations

from coopmat import ir
from coopmat.codegen.code import Code
from coopmat.codegen.cuda import nvrtc


def generate(kernel: ir.Kernel) -> Code:
    from coopmat.codegen.cuda.cooperative import CudaWriter  # which a process that finds its code on disk never needs

    writer = CudaWriter(kernel)
    source = writer.source()
    return Code(kernel, writer.entry_point, source, nvrtc.cubin(source, kernel.target.name))
