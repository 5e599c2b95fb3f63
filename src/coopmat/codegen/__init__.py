"""Turns IR into each target's code. Every language has a module of its name, with a `generate` function."""

from __future__ import annotations

import importlib

from coopmat import ir
from coopmat.codegen.code import Code
from coopmat.ir.passes import without_checks

__all__ = ["Code", "generate"]


def generate(kernel: ir.Kernel) -> Code:
    writer = importlib.import_module(f"{__name__}.{kernel.target.language}")
    code: Code = writer.generate(without_checks(kernel))
    return code
