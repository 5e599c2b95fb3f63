"""`@coopmat.kernel`."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from coopmat import dtypes, ir
from coopmat.api import repeats
from coopmat.api.export import CompiledKernel, compile_kernel
from coopmat.api.frameworks import NUMPY, framework_of
from coopmat.api.numbers import as_number, is_number, number_type
from coopmat.api.placement import Placement
from coopmat.api.spec import Spec
from coopmat.cache import Recent
from coopmat.dtypes import DType, float32, float64
from coopmat.errors import InvalidConfigError, OperandTypeError
from coopmat.lang import View, context
from coopmat.lang.trace import source
from coopmat.lang.trace.activation import traced
from coopmat.lang.trace.fingerprint import fingerprint
from coopmat.lang.trace.tracing import RunTime, trace
from coopmat.lang.trace.watch import key_of
from coopmat.library.gemm.launches import open_up
from coopmat.quant.tensor import Matrix, flatten, planes_of
from coopmat.runtime import Argument, Device, Grid, Origin, Program, Routine, Tensor
from coopmat.targets import Target, as_target

T = TypeVar("T")

# Marks a parameter as a compile-time constant: `size: Const[int]`.
Const = Annotated[T, "coopmat.Const"]

Shape = int | Sequence[int]


def _role(annotation: object) -> object:
    """`Const`, `View`, an element type, or None. An annotation may have been left as text."""
    if isinstance(annotation, str):
        name = re.match(r"['\"]?(?:\w+\.)*(\w*)", annotation)[1]  # type: ignore[index]
        return {"Const": Const, "View": View, **{dtype.name: dtype for dtype in dtypes.ALL}}.get(name)
    if get_args(Const)[1] in getattr(annotation, "__metadata__", ()):
        return Const
    return annotation if annotation is View or isinstance(annotation, DType) else None


def _three(sizes: Shape, name: str) -> Grid:
    if type(sizes) is int:
        return sizes, 1, 1
    if type(sizes) is tuple and len(sizes) == 2 and type(sizes[0]) is type(sizes[1]) is int:
        return sizes[0], sizes[1], 1
    try:
        given = sizes if isinstance(sizes, (tuple, Sequence)) else [sizes]
        if len(given) > 3:
            raise ValueError
        x, y, z = (*map(operator.index, given), 1, 1)[:3]
    except (TypeError, ValueError):
        raise InvalidConfigError(f"{name} must be one to three integers, not {sizes!r}") from None
    return x, y, z


def _geometry(target: Target, workgroup: Shape | None, subgroups: int | None, cluster: int) -> ir.Geometry:
    if workgroup is not None and subgroups is not None:
        raise InvalidConfigError("give `workgroup` (threads) or `subgroups`, not both")
    if workgroup is None:
        workgroup = _three(1 if subgroups is None else subgroups, "subgroups")[0] * target.subgroup_size
    return ir.Geometry(_three(workgroup, "workgroup"), _three(cluster, "cluster")[0])


class _Mark(NamedTuple):
    """Stands for an argument, to see where the signature binds it."""

    position: int


class _Call:
    """A call's arguments, sorted into arrays, numbers and compile-time objects."""

    def __init__(self, kernel: Kernel, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        try:
            bound = kernel._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise OperandTypeError(f"{kernel.__name__}: {error}") from None
        bound.apply_defaults()
        self.keywords = tuple(bound.kwargs)
        self.items = [*bound.args, *bound.kwargs.values()]
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        names = [
            name
            for name, value in bound.arguments.items()
            for _ in (value if kernel._signature.parameters[name].kind in variadic else [value])
        ]
        # Positions among `items`; for numbers, with the parameter's name and role.
        self.arrays: list[int] = []
        self.numbers: list[tuple[int, str, object]] = []
        for position, (name, item) in enumerate(zip(names, self.items, strict=True)):
            role = kernel._roles[name]
            if role is not Const and (isinstance(item, Spec) or framework_of(item)) and not isinstance(role, DType):
                self.arrays.append(position)
            elif role is not Const and role is not View and is_number(item):
                self.numbers.append((position, name, role))
            elif role is not Const and role is not None and item is not None:
                wanted = "an array" if role is View else "a number"
                raise OperandTypeError(f"`{name}` must be {wanted}, not {type(item).__name__}")

    def bind(self, tensors: Sequence[Tensor], target: Target) -> tuple[list[Any], list[Argument]]:
        """What the tracer is given for each argument, and the values of the run-time ones."""
        placeholders = list(self.items)
        values: dict[int, Argument] = dict(zip(self.arrays, tensors, strict=True))
        for position, tensor in zip(self.arrays, tensors, strict=True):
            placeholders[position] = RunTime(tensor.view_type(target))
        default_float = float64 if any(tensor.dtype is float64 for tensor in tensors) else float32
        for position, name, role in self.numbers:
            dtype = number_type(name, self.items[position], role, default_float)
            placeholders[position], values[position] = RunTime(dtype), dtype.round(as_number(self.items[position]))
        return placeholders, [values[position] for position in sorted(values)]

    def trace(self, kernel: Kernel, placeholders: list[Any], target: Target, geometry: ir.Geometry) -> ir.Kernel:
        count = len(placeholders) - len(self.keywords)
        keywords = dict(zip(self.keywords, placeholders[count:], strict=True))
        return trace(kernel._function, placeholders[:count], target, geometry, keywords)


class Kernel:
    """A Python function that compiles for whichever device launches it.

    Arrays and numbers are run-time arguments. Parameters marked `Const`, and all other objects, are
    compile-time: each new value, like each change to a helper or a captured constant, compiles anew.
    """

    __name__: str

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType):
            raise OperandTypeError(f"`coopmat.kernel` decorates a Python function, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        source.remember(function.__code__.co_filename)
        self._function = function
        self._signature = inspect.signature(function, follow_wrapped=False)
        self._roles = {name: _role(each.annotation) for name, each in self._signature.parameters.items()}

    def __repr__(self) -> str:
        return f"<coopmat kernel {self.__name__}>"

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        """Another kernel may call it as a helper."""
        if context.active.get(None) is None:
            raise OperandTypeError(f"a kernel runs with `{self.__name__}.launch(..., grid=...)`")
        traced(self._function)(*arguments, **keywords)

    def launch(
        self,
        *arguments: Any,
        grid: Shape,
        workgroup: Shape | None = None,
        subgroups: int | None = None,
        cluster: int = 1,
        device: str | Device | None = None,
        **keywords: Any,
    ) -> None:
        """Runs `grid` workgroups, each of `workgroup` threads or `subgroups` subgroups (by default, one)."""
        given = (*arguments, *keywords.values())
        items, others = repeats.split(given)
        counts = _three(grid, "grid")
        threads = None if workgroup is None else _three(workgroup, "workgroup")
        groups = None if subgroups is None else _three(subgroups, "subgroups")
        settings = self, counts, threads, groups, _three(cluster, "cluster"), device, *keywords, *map(type, given)
        key: list[Any] = [settings, key_of(self._function, others)]
        repeat, places = repeats.find(key, items)
        if repeat is not None and repeat.run(items, places):
            return
        call = _Call(self, arguments, keywords)
        placement = Placement([call.items[position] for position in call.arrays], device)
        chosen = placement.device
        geometry = _geometry(chosen.target, workgroup, subgroups, cluster)
        placeholders, values = call.bind(placement.bring(), chosen.target)
        constants = [None if isinstance(each, RunTime) else each for each in placeholders]
        types = tuple(each.type if isinstance(each, RunTime) else None for each in placeholders)
        program = _programs.get(
            (chosen, geometry, types, call.keywords, fingerprint((self._function, *constants))),
            lambda: chosen._load(Origin(lambda: call.trace(self, placeholders, chosen.target, geometry))),
        )
        routine = Routine(chosen)
        routine.add(program, flatten(open_up(routine, values)), counts)
        routine.run([plane.memory for each in placement.tensors for plane in planes_of(each)], placement.stream)
        # An encoded array is several of the program's arguments, so their numbers are not the arrays'.
        arrays = itertools.accumulate(isinstance(value, Matrix) for value in values)
        owners = [count - 1 for count, value in zip(arrays, values, strict=True) for _ in flatten([value])]
        written = [owners[number] for number in program.interface.written]
        placement.send_back(written)
        if key and not placement.has_copies and (positions := self._positions(call, arguments, keywords)) is not None:
            repeat = repeats.Repeat(routine, placement, items, positions, [positions[number] for number in written])
            repeats.remember(key, items, repeat)

    def _positions(self, call: _Call, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[int] | None:
        """Of the call's arrays, among the items that were sketched; None if any array is a constant or a default."""
        given = [*arguments, *keywords.values()]
        marks = [_Mark(count - 1) for count in itertools.accumulate(bool(repeats.sketcher_of(each)) for each in given)]
        count = len(arguments)
        bound = self._signature.bind(*marks[:count], **dict(zip(keywords, marks[count:], strict=True)))
        bound.apply_defaults()
        found = [(*bound.args, *bound.kwargs.values())[position] for position in call.arrays]
        positions = [each.position for each in found if isinstance(each, _Mark)]
        return positions if len(positions) == len(found) == len([*filter(framework_of, given)]) else None

    def compile(
        self,
        *arguments: Any,
        target: str | Target,
        workgroup: Shape | None = None,
        subgroups: int | None = None,
        cluster: int = 1,
        **keywords: Any,
    ) -> CompiledKernel:
        """Its code for a target that need not be present. A `Spec` may stand for any array."""
        call, chosen = _Call(self, arguments, keywords), as_target(target)
        arrays = [call.items[position] for position in call.arrays]
        tensors = [
            each._tensor if isinstance(each, Spec) else (framework_of(each) or NUMPY).adopt(each) for each in arrays
        ]
        placeholders, _ = call.bind(tensors, chosen)
        geometry = _geometry(chosen, workgroup, subgroups, cluster)
        return compile_kernel(call.trace(self, placeholders, chosen, geometry), placeholders)


_programs: Recent[Program] = Recent(512)


def kernel(function: Callable[..., None]) -> Kernel:
    """Makes a function a `Kernel`."""
    return Kernel(function)
