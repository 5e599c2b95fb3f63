"""WGSL, for browsers, wgpu and Dawn."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat import ir
from coopmat.codegen.code import Code
from coopmat.codegen.wgsl.module import Module


def generate(kernel: ir.Kernel, bindings: Sequence[int] | None = None) -> Code:
    """The shader. `bindings` numbers each global buffer, so that those in one memory can share a binding.

    Group 0 holds the global buffers in order, read-only unless written, and then one uniform buffer with
    `kernel.parameters`, 4 bytes each, if there are any. Every buffer's size must be a multiple of 16 bytes.
    `Code.details` holds:

    - `required_features` and `required_limits`, as `requestDevice` takes them.
    - `subgroup_size`: the size that subgroups must have, or None if any will do.
    - `matrices`: the configurations that the adapter must list.
    """
    groups: dict[int, list[ir.Buffer]] = {}
    for at, buffer in enumerate(kernel.buffers("global")):
        groups.setdefault(at if bindings is None else bindings[at], []).append(buffer)
    return Module(kernel, list(groups.values())).code()
