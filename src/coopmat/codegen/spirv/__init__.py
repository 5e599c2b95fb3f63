"""SPIR-V for Vulkan 1.3."""

from __future__ import annotations

from collections.abc import Collection

from coopmat import ir
from coopmat.codegen.code import Code, entry_point
from coopmat.codegen.spirv.disassembly import disassemble
from coopmat.codegen.spirv.spec import VERSION
from coopmat.codegen.spirv.writer import Writer
from coopmat.targets import vulkan


def generate(kernel: ir.Kernel, overlapping: Collection[int] | None = None) -> Code:
    """`overlapping` numbers the arguments that may share memory. By default, all may."""
    writer = Writer(kernel, range(len(kernel.arguments)) if overlapping is None else overlapping)
    name = entry_point(kernel)
    binary = writer.assemble(name)
    full_subgroups = {"subgroupSizeControl", "computeFullSubgroups"} if writer.uses_subgroups else set()
    features = writer.module.features | full_subgroups
    details = {
        "spirv_version": ".".join(map(str, VERSION)),
        "vulkan_version": ".".join(map(str, vulkan.VERSION)),
        "vulkan_features": sorted(features),
        "vulkan_extensions": vulkan.extensions_for(features),
        "required_subgroup_size": kernel.target.subgroup_size if writer.uses_subgroups else None,
        # If not, the scalars are in a storage buffer, at the binding after the last array.
        "push_constants": writer.pushes,
    }
    return Code(kernel, name, "", binary, details)


def assembly(code: Code) -> str:
    return disassemble(code.binary or b"")
