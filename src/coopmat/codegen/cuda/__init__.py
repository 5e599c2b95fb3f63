"""CUDA C++ with inline PTX, compiled by NVRTC. It needs no headers, driver or toolkit."""

from __future__ import annotations

from coopmat import ir
from coopmat.codegen.code import Code
from coopmat.codegen.cuda import nvrtc
from coopmat.codegen.cuda.cooperative import CudaWriter


def generate(kernel: ir.Kernel) -> Code:
    writer = CudaWriter(kernel)
    source = writer.source()
    return Code(kernel, writer.entry_point, source, nvrtc.cubin(source, kernel.target.name))
