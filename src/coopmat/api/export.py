"""Generated code, with all that another host needs in order to launch it."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coopmat import codegen, drafts, ir
from coopmat.api.manifest import FILE_NAME, Manifest, longest_axis
from coopmat.dtypes import DType
from coopmat.errors import FileError, OperandTypeError
from coopmat.ir import ViewType
from coopmat.lang.trace.tracing import RunTime, parts_of
from coopmat.lang.workgroup import MAX_GRID
from coopmat.library.gemm.formulas import Size
from coopmat.library.gemm.pipeline import Pipeline
from coopmat.library.gemm.problem import Operands
from coopmat.quant.tensor import EncodedType, Matrix

_LINE_LENGTH = 120


class CompiledKernel:
    """A kernel's code for one target."""

    def __init__(self, code: codegen.Code, types: Sequence[ViewType | DType]) -> None:
        # The code knows an encoded argument only as its planes, so the arguments' own types come with it.
        self._code, self._types = code, types

    def __repr__(self) -> str:
        return f"<coopmat kernel {self._code.kernel.name} compiled for {self._code.kernel.target.name}>"

    @property
    def source(self) -> str:
        """Empty where the language has no text."""
        return self._code.source

    @property
    def binary(self) -> bytes | None:
        """A cubin, SPIR-V or an object file; None where only the target's own tools can make one."""
        return self._code.binary

    @property
    def ir(self) -> str:
        """The intermediate representation, as text to read."""
        return ir.format_kernel(self._code.kernel)

    @property
    def metadata(self) -> dict[str, Any]:
        """How to launch it: what `export` writes as JSON, with the one launch's keys at the top level."""
        document = _describe_kernel(self._code, self._types).document
        (launch,) = document.pop("launches")
        return {**document, **launch}

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the code and a manifest into `folder`, and returns the manifest's path."""
        return _write(folder, _describe_kernel(self._code, self._types))


def compile_kernel(kernel: ir.Kernel, arguments: Sequence[object]) -> CompiledKernel:
    """`arguments` are those that it was traced with."""
    return CompiledKernel(codegen.generate(kernel), [each.type for each in arguments if isinstance(each, RunTime)])


def export_plan(pipeline: Pipeline, folder: str | os.PathLike[str]) -> Path:
    return _write(folder, _describe_plan(pipeline))


def _numbered(names: Sequence[str], pattern: str) -> list[str]:
    """The names, with a number on those that repeat."""
    return [
        pattern.format(name, names[:at].count(name)) if names.count(name) > 1 else name for at, name in enumerate(names)
    ]


def _describe_kernel(code: codegen.Code, types: Sequence[ViewType | DType]) -> Manifest:
    """The host chooses every size of a lone kernel, and its grid."""
    kernel = code.kernel
    manifest = Manifest(kernel.target, kernel.name)
    multiples = (kernel.geometry.cluster, 1, 1)
    grid = [manifest.size(f"grid.{axis}", 0, MAX_GRID, multiple) for axis, multiple in enumerate(multiples)]
    written = {buffer.argument for buffer in kernel.written}
    mapped = {each.buffer.argument for each in kernel.tensor_maps}  # TMA cannot address an empty array
    arguments: list[Matrix | Size] = []
    *numbers, _ = itertools.accumulate((len(parts_of(type)) for type in types), initial=0)
    names = _numbered([kernel.arguments[number][0] for number in numbers], "{}[{}]")
    for number, name, type in zip(numbers, names, types, strict=True):
        if isinstance(type, ViewType):
            bounds = int(number in mapped), longest_axis(type)
            shape = [manifest.size(f"{name}.size.{axis}", *bounds) for axis in range(type.rank)]
            arguments.append(manifest.array(name, shape, type, written=number in written))
        else:
            arguments.append(manifest.number(name, type))
    manifest.launch(code, arguments, grid)
    return manifest


def _describe_plan(pipeline: Pipeline) -> Manifest:
    manifest = Manifest(pipeline.target, f"{pipeline.strategy.name} for {pipeline.sizes}")
    scratch = [*(each for each, _ in pipeline.copies.values()), pipeline.sums]
    types = {each.name: each.type for each in scratch if each is not None}
    operands = _declare_operands(manifest, pipeline)
    launches = list(pipeline.launches(operands, lambda name, count, _: manifest.scratch(name, count, types[name])))
    kernels = [launch.specialization.trace(pipeline.target) for launch in launches]
    # Entry points differ, so that they can be linked into one library.
    names = _numbered([each.name for each in kernels], "{}_{}")
    for launch, kernel, name in zip(launches, kernels, names, strict=True):
        manifest.launch(codegen.generate(replace(kernel, name=name)), launch.arguments, launch.grid)
    return manifest


def _is_encoded_across_batch(type: ViewType) -> bool:
    return isinstance(type, EncodedType) and (type.rank > 3 or type.encoding.axis == 0 or type.encoding.blocks[0] > 1)


def _one_matrix(stack: ViewType) -> ViewType:
    type = replace(stack, rank=2, unit_axis=stack.unit_axis - 1 if stack.unit_axis else None)
    return replace(type, encoding=type.encoding.with_axes([1, 2])) if isinstance(type, EncodedType) else type


def _declare_operands(manifest: Manifest, pipeline: Pipeline) -> Operands:
    problem, adds = pipeline.problem, pipeline.problem.epilogue.adds
    names = ["c"] * adds + [f"epilogue_args[{number}]" for number in range(len(problem.extras) - adds)]
    extras = list(zip(names, problem.extras, problem.epilogue.broadcasts, strict=True))
    arrays = [each for each in (problem.a, problem.b, problem.out, *problem.extras) if isinstance(each, ViewType)]
    longest = dict.fromkeys("mnk", most := min(map(longest_axis, arrays)))
    for _, type, broadcast in extras:
        for axis, size in enumerate("mn"):
            # It was planned at a size of 1, and the kernel could not now both step along it and stand still.
            if isinstance(type, ViewType) and broadcast[axis] and type.unit_axis == type.rank - 2 + axis:
                longest[size] = 1
    # Kernels always have a batch axis. One that was planned for a single matrix does not show it.
    batched = pipeline.sizes.batch != 1 or any(map(_is_encoded_across_batch, arrays))
    batch = [manifest.size(f"batch.{axis}", 1, most) for axis in range(problem.out.rank - 2) if batched]
    m, n, k = (manifest.size(name, 1, maximum) for name, maximum in longest.items())

    def array(name: str, type: ViewType, sides: tuple[Size, Size], broadcast: Sequence[bool] = (False, False)) -> Any:
        stored = [1 if fixed else side for side, fixed in zip(sides, broadcast, strict=True)]
        tensor = manifest.array(name, (*batch, *stored), type if batched else _one_matrix(type), written=name == "out")
        tensor = tensor.broadcast_to((*batch, *sides)) if any(broadcast) else tensor
        return tensor if batched else tensor.with_axis(0)

    a, b, out = array("a", problem.a, (m, k)), array("b", problem.b, (k, n)), array("out", problem.out, (m, n))
    alpha = manifest.number("alpha", problem.precision.epilogue)
    beta = manifest.number("beta", problem.precision.epilogue) if adds else 0
    rest = [
        array(name, type, (m, n), broadcast) if isinstance(type, ViewType) else manifest.number(name, type)
        for name, type, broadcast in extras
    ]
    return Operands(a, b, out, alpha, beta, tuple(rest))


# ---- Files


def _format(item: Any, indent: str = "") -> str:
    """JSON with each short item on one line, so that people and diffs can read it."""
    text, inner = json.dumps(item, allow_nan=False), indent + "  "
    if len(inner + text) <= _LINE_LENGTH or not isinstance(item, dict | list):
        return text
    if isinstance(item, dict):
        parts = [f"{json.dumps(key)}: {_format(value, inner)}" for key, value in item.items()]
    else:
        parts = [_format(each, inner) for each in item]
    return f"{text[0]}\n{inner}" + f",\n{inner}".join(parts) + f"\n{indent}{text[-1]}"


def _write(folder: str | os.PathLike[str], manifest: Manifest) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise OperandTypeError(f"the folder must be a path, not {type(folder).__name__}")
    files = {**manifest.files, FILE_NAME: f"{_format(manifest.document)}\n".encode()}
    path = Path(folder)

    def write(unfinished: Path) -> None:
        for name, content in files.items():
            with (unfinished / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        # The old manifest goes first and the new one comes last, so none ever describes another's code.
        (path / FILE_NAME).unlink(missing_ok=True)
        for name in files:
            (unfinished / name).replace(path / name)

    try:
        path.mkdir(parents=True, exist_ok=True)
        for name in files:
            drafts.check_writable(path / name)
        drafts.in_folder(path, write)
    except (OSError, ValueError) as error:
        raise FileError(
            f"cannot export to {os.fspath(folder)!r}: {getattr(error, 'strerror', None) or error}"
        ) from error
    return path / FILE_NAME
