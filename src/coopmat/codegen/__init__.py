"""Turns IR into each target's code. Every language has a module of its name, with a `generate` function."""

from __future__ import annotations

import importlib

from coopmat import ir
from coopmat.codegen.code import Code
from coopmat.ir.passes import without_checks

__all__ = ["Code", "assembly", "generate"]


def generate(kernel: ir.Kernel) -> Code:
    writer = importlib.import_module(f"{__name__}.{kernel.target.language}")
    code: Code = writer.generate(without_checks(kernel))
    return code


def assembly(code: Code) -> str:
    """The lowest text that can be had with no tool of the target's. Unless its module knows better, the source."""
    writer = importlib.import_module(f"{__name__}.{code.kernel.target.language}")
    text: str = writer.assembly(code) if hasattr(writer, "assembly") else code.source
    return text
