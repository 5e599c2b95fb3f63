"""The IR as text, for people and for cache keys. Equal text means equal code."""

from __future__ import annotations

import dataclasses

from coopmat.ir import operations as ops
from coopmat.ir.kernel import Kernel
from coopmat.ir.types import Buffer, Mbarriers, TensorMap, Type, Variable
from coopmat.targets import MmaConfig


def format_kernel(kernel: Kernel) -> str:
    names: dict[object, str] = {}
    lines = [f"kernel {kernel.name!r} for {kernel.target.name}, {kernel.geometry}"]
    lines += [f"  argument {name!r}: {kind}" for name, kind in kernel.arguments]

    def declare(item: object, stem: str, description: str) -> str:
        names[item] = name = f"{stem}{len(names)}"
        declarations.append(f"  {name}: {description}")
        return name

    def show(item: object) -> str:
        match item:
            case ops.Constant():
                return f"{item.value!r}:{item.type}"
            case ops.Parameter():
                return f"${item.source}[{item.argument}, {item.axis}]:{item.type}"
            case ops.Builtin():
                return f"${item.name}"
            case ops.Value():
                return names.setdefault(item, f"%{len(names)}")
            case Buffer() | Variable() | Mbarriers() if item in names:
                return names[item]
            case Buffer():
                extent = f"of argument {item.argument}" if item.space == "global" else f"[{item.size}]"
                return declare(item, "@", f"{item.name!r} {item.space} {item.dtype} {extent} at {item.alignment}")
            case Variable():
                return declare(item, "&", f"{item.name!r} {item.type}")
            case Mbarriers():
                return declare(item, "@", f"{item.count} mbarriers of {item.arrivals} arrivals")
            case Type() | MmaConfig():
                return f"<{item}>"
            case TensorMap() | ops.SharedOperand():
                return show(tuple(getattr(item, each.name) for each in dataclasses.fields(item)))
            case tuple():
                return f"({', '.join(map(show, item))})"
        return repr(item)

    def write(block: ops.Block, indent: str) -> None:
        for operation in block:
            fields = [item for item in ops.attributes(operation) if not isinstance(item, list)]
            head = f"{show(operation)}: {fields.pop(0)} = " if isinstance(operation, ops.Value) else ""
            body.append(f"{indent}{head}{type(operation).__name__} {', '.join(map(show, fields))}".rstrip())
            for position, nested in enumerate(ops.blocks(operation)):
                if position and nested:
                    body.append(f"{indent}Else")
                write(nested, indent + "  ")

    declarations: list[str] = []
    body: list[str] = []
    write(kernel.body, "  ")
    return "\n".join([*lines, *declarations, *body, ""])
