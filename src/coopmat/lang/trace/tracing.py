"""Runs a Python function to get its IR."""

from __future__ import annotations

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Any

from coopmat import ir
from coopmat.dtypes import DType, bool_, float32, float64, int64, uint8
from coopmat.errors import (
    CompileError,
    InvalidConfigError,
    Location,
    TargetLimitError,
    UnavailableError,
    warn_at,
)
from coopmat.ir import Buffer, Geometry, Type, ViewType, ops
from coopmat.ir.facts import Facts, unknown
from coopmat.ir.passes import used_values, without_dead_code
from coopmat.ir.printer import format_kernel
from coopmat.lang import fragments
from coopmat.lang.context import Trace, active
from coopmat.lang.conversions import convert, working_type
from coopmat.lang.storage import Strided
from coopmat.lang.trace import jumps
from coopmat.lang.trace.activation import traced
from coopmat.lang.trace.containers import cannot_change
from coopmat.lang.trace.diagnosis import locate_error
from coopmat.lang.trace.outer import Outer
from coopmat.lang.trace.reads.search import find_reads
from coopmat.lang.trace.state import check_sealed
from coopmat.lang.values import Index, Value
from coopmat.lang.views import View
from coopmat.targets import Feature, Target
from coopmat.targets.mma import fragment_maker
from coopmat.targets.nvidia import MAX_CLUSTER

# Sizes, strides and offsets stay this far inside their type, which leaves room to round them up.
HEADROOM_BITS = 2


@dataclass(frozen=True)
class Composite(ViewType, ABC):
    """The type of an array that is passed as several plain ones, and that the kernel sees as one view."""

    @abstractmethod
    def parts(self) -> dict[str, ViewType]:
        """By what is added to the argument's name."""

    @abstractmethod
    def assemble(self, parts: Sequence[View]) -> View: ...


def parts_of(type: ViewType | DType) -> Mapping[str, ViewType | DType]:
    return type.parts() if isinstance(type, Composite) else {"": type}


@dataclass(frozen=True)
class RunTime:
    """Stands for an argument that is passed at each launch: an array, or a number of this type."""

    type: ViewType | DType


def run_time_arguments(name: str, argument: object) -> Iterator[tuple[str, RunTime]]:
    """The argument, or what its tuples and lists hold, where that is a `RunTime`. Each comes with a name."""
    if isinstance(argument, RunTime):
        yield name, argument
    elif isinstance(argument, tuple | list):
        for position, each in enumerate(argument):
            yield from run_time_arguments(f"{name}[{position}]", each)


def rebuilt(model: Any, items: Sequence[Any]) -> Any:
    """A tuple, named tuple or list like `model`."""
    return getattr(model, "_make", type(model))(items)


def passed_as(dtype: DType) -> DType:
    """The type in which a number argument reaches the kernel."""
    return working_type(uint8 if dtype is bool_ else dtype)


def trace(
    function: Callable[..., object],
    arguments: Sequence[object],
    target: Target,
    geometry: Geometry,
    keywords: Mapping[str, object] | None = None,
    *,
    fast_math: bool = False,
    run: Callable[[Callable[[], None]], None] = operator.call,
) -> ir.Kernel:
    """The validated IR of `function(*arguments, **keywords)`. Run-time arguments are numbered in that order.

    `run` is handed that call, to make it as often and wherever it likes.
    """
    _check_geometry(geometry, target)
    keywords = keywords or {}
    code = function.__code__
    home = Location(code.co_filename, code.co_firstlineno)
    names = [*code.co_varnames[: code.co_argcount], *[_variadic_name(function)] * len(arguments)]
    given = [*zip(names, arguments, strict=False), *keywords.items()]
    types = [(name, each.type) for argument in given for name, each in run_time_arguments(*argument)]
    declared = tuple((name + suffix, part) for name, type in types for suffix, part in parts_of(type).items())
    doubles = any(isinstance(type, ViewType) and type.dtype is float64 for _, type in declared)
    constants = [None if isinstance(item, RunTime) else item for _, item in given]

    def split(items: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
        return items[: len(arguments)], dict(zip(keywords, items[len(arguments) :], strict=True))

    def attempt(outer: Outer) -> ir.Kernel:
        state = Trace(target, geometry, float64 if doubles else float32, fast_math)
        state.outer = outer
        # Both are set by one call and reset by another, so that no interrupt leaves this thread inside a kernel.
        variables: tuple[ContextVar[Any], ...] = active, fragment_maker
        tokens: list[Token[Any]] = []
        resets = map(ContextVar.reset, variables, tokens)
        try:
            tokens.extend(map(ContextVar.set, variables, (state, fragments.Maker())))
            inputs = iter([_declare(state, number, name, type, home) for number, (name, type) in enumerate(declared)])
            positional, named = split([_fill_in(item, inputs) for _, item in given])

            def call() -> None:
                outer.begin_call()
                if traced(function)(*positional, **named) is not None:
                    raise CompileError("a kernel returns nothing; write results to an array argument")

            run(call)
            check_sealed()
            outer.check_large_arrays()
        except Exception as error:
            located = locate_error(error, state, code)
            raise located from (error.__cause__ if located is error else error)
        finally:
            list(resets)
            outer.release()
        body = jumps.resolve(state.builder.region.block)
        kernel = ir.Kernel(function.__name__, target, geometry, declared, body, tuple(state.notes))
        _warn_of_unused_products(kernel, state)
        return without_dead_code(kernel)

    kernel = _trace_soundly(attempt, lambda: Outer(find_reads(function, *split(constants), importing=True)))
    ir.validate(kernel)
    return kernel


def _trace_soundly(attempt: Callable[[Outer], ir.Kernel], find_outer: Callable[[], Outer]) -> ir.Kernel:
    """Traces a second time in the two cases where the first does not settle the matter."""
    outer = find_outer()
    try:
        kernel = attempt(outer)
    except CompileError as error:
        if not outer.has_copied_instances:
            raise
        # The name that held a copy may never have been used, and then nothing need stand for it.
        outer.rewind()
        outer.may_copy_instances = False
        try:
            kernel = attempt(outer)
        except CompileError:
            raise error from error.__cause__
    if outer.memos:
        memo, line = outer.memos[0]
        outer.fill_memos()
        filled = find_outer()
        filled.may_copy_instances = outer.may_copy_instances
        if format_kernel(attempt(filled)) != format_kernel(kernel) or filled.memos:
            outer.rewind()
            raise CompileError(cannot_change(memo.container).message, line)
    return kernel


def _warn_of_unused_products(kernel: ir.Kernel, state: Trace) -> None:
    if state.products:
        # A loop's body may have been traced more than once, and only the last time counts.
        present, used = set(kernel.operations), used_values(kernel)
        lines = {line: None for line, values in state.products if not present.isdisjoint(values)}
        for line in lines.keys() - {line for line, values in state.products if not used.isdisjoint(values)}:
            warn_at(line, "this product is never used. `mul_add` changes nothing: write `acc = mul_add(a, b, acc)`")


def _fill_in(argument: Any, inputs: Iterator[Any]) -> object:
    if isinstance(argument, RunTime):
        return _assemble(argument.type, inputs)
    if any(run_time_arguments("", argument)):
        return rebuilt(argument, [_fill_in(each, inputs) for each in argument])
    return argument


def _assemble(type: ViewType | DType, inputs: Iterator[Any]) -> object:
    return type.assemble([next(inputs) for _ in type.parts()]) if isinstance(type, Composite) else next(inputs)


def _variadic_name(function: Callable[..., object]) -> str:
    return inspect.getargs(function.__code__).varargs or "argument"


def _check_geometry(geometry: Geometry, target: Target) -> None:
    if min(geometry.workgroup) < 1 or not 1 <= geometry.cluster <= MAX_CLUSTER:
        raise InvalidConfigError(f"a workgroup needs at least one thread, and a cluster 1 to {MAX_CLUSTER} workgroups")
    if geometry.threads > target.max_workgroup_size:
        raise UnavailableError(
            f"a workgroup of {geometry.threads} threads is more than the {target.max_workgroup_size} of {target.name}"
        )
    if geometry.cluster > 1 and not target.has(Feature.CLUSTERS):
        raise UnavailableError(f"{target.name} does not have clusters")


def _declare(state: Trace, number: int, name: str, type: ViewType | DType, home: Location) -> View | Value:
    if isinstance(type, DType):
        wide = passed_as(type)
        parameter = state.leaf(ops.Parameter(Type(wide), name, "value", number), unknown(wide))
        return Value(convert(parameter, type))

    def field(source: Any, axis: int, dtype: DType, signed: bool, divisor: int) -> Value:
        limit = 1 << dtype.bits - HEADROOM_BITS
        label = f"{name}_{source}" if source == "offset" else f"{name}_{source}_{axis}"
        parameter = ops.Parameter(Type(dtype), label, source, number, axis)
        return Value(state.leaf(parameter, Facts(-limit if signed else 0, limit, divisor)))

    state.has_long_axis |= type.size_dtype is int64
    shape = [field("size", axis, type.size_dtype, False, 1) for axis in range(type.rank)]
    strides: list[Index] = [
        1 if axis == type.unit_axis else field("stride", axis, type.index_dtype, type.alignment == 1, type.alignment)
        for axis in range(type.rank)
    ]
    offset = field("offset", 0, type.index_dtype, False, type.alignment)
    if not state.target.holds(type.dtype) or not state.target.holds(type.index_dtype):
        raise TargetLimitError(f"{state.target.name} has no 64-bit types, which argument `{name}` needs")
    buffer = Buffer(name, "global", uint8 if type.dtype is bool_ else type.dtype, home, argument=number)
    return View._of(Strided(buffer, type.dtype, shape, strides, offset, type))
