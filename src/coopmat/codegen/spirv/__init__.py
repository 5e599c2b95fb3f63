"""SPIR-V for Vulkan 1.3."""

from __future__ import annotations

from collections.abc import Collection

from coopmat import ir
from coopmat.codegen.code import Code, entry_point
from coopmat.codegen.spirv.spec import VERSION
from coopmat.codegen.spirv.writer import Writer
from coopmat.targets import vulkan


def generate(kernel: ir.Kernel, overlapping: Collection[int] | None = None) -> Code:
    """`overlapping` numbers the arguments that may share memory. By default, all may."""
    writer = Writer(kernel, range(len(kernel.arguments)) if overlapping is None else overlapping)
    name, buffers = entry_point(kernel), kernel.buffers("global")
    binary = writer.assemble(name)
    features = writer.module.features | (
        {"subgroupSizeControl", "computeFullSubgroups"} if writer.uses_subgroups else set()
    )
    details = {
        "spirv_version": ".".join(map(str, VERSION)),
        "vulkan_version": ".".join(map(str, vulkan.VERSION)),
        "vulkan_features": sorted(features),
        "vulkan_extensions": vulkan.extensions_for(features),
        "required_subgroup_size": kernel.target.subgroup_size if writer.uses_subgroups else None,
        "descriptors": [
            {
                "set": 0,
                "binding": number,
                "type": "storage_buffer",
                "argument": kernel.arguments[buffer.argument][0],
                "written": buffer in kernel.written,
            }
            for number, buffer in enumerate(buffers)
        ],
        "scalar_block": {
            **(
                {"type": "push_constants"}
                if writer.pushes
                else {"type": "storage_buffer", "set": 0, "binding": len(buffers)}
            ),
            "bytes": writer.parameter_bytes,
            "members": [
                {"name": each.name, "dtype": str(each.type.dtype), "offset": offset}
                for each, offset in zip(kernel.parameters, writer.offsets, strict=True)
            ],
        },
    }
    return Code(kernel, name, "", binary, details)
