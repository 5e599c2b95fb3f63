"""`@coopmat.kernel`."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, Literal, NamedTuple, overload

from coopmat import codegen
from coopmat.dtypes import DType, float32, float64
from coopmat.errors import OperandTypeError
from coopmat.lang import View, context
from coopmat.lang.trace import source
from coopmat.lang.trace.activation import traced
from coopmat.lang.trace.fingerprint import fingerprint
from coopmat.lang.trace.tracing import RunTime
from coopmat.launch import repeats
from coopmat.launch.compiled import CompiledKernel
from coopmat.launch.frameworks import NUMPY, framework_of
from coopmat.launch.geometry import Options, Shape, as_grid
from coopmat.launch.numbers import as_number, is_number, number_type
from coopmat.launch.placement import Placement
from coopmat.launch.roles import UNRESOLVED, enclosing_names, role_of
from coopmat.launch.roles import Const as Const
from coopmat.launch.spec import Spec
from coopmat.launch.specialization import Specialization
from coopmat.quant.tensor import Matrix, flatten
from coopmat.runtime import Argument, Device, Tensor
from coopmat.targets import Target, as_target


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
            role = kernel._role(name, item)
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

    def specialize(self, kernel: Kernel, placeholders: list[Any], options: Options, target: Target) -> Specialization:
        geometry = options.geometry(target)
        return Specialization(
            kernel._function, tuple(placeholders), geometry, self.keywords, kernel._fast_math, options.is_default
        )


class Kernel:
    """A Python function that compiles for whichever device launches it.

    Arrays and numbers are run-time arguments. Parameters marked `Const`, and all other objects, are
    compile-time: each new value, like each change to a helper or a captured constant, compiles anew.
    """

    __name__: str
    _fast_math = False

    def __init__(self, function: Callable[..., None], *, fast_math: bool = False) -> None:
        if not isinstance(function, FunctionType):
            raise OperandTypeError(f"`coopmat.kernel` decorates a Python function, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        source.remember(function.__code__.co_filename)
        self._function, self._fast_math = function, bool(fast_math)
        self._signature = inspect.signature(function, follow_wrapped=False)
        names, parameters = enclosing_names(function), self._signature.parameters
        self._roles = {name: role_of(each.annotation, function, names) for name, each in parameters.items()}
        # Stands for it among the repeated calls, which would otherwise keep all that it captures alive.
        self._token = object()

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
        grid: Shape | Literal["resident"],
        workgroup: Shape | None = None,
        subgroups: int | None = None,
        cluster: int = 1,
        device: str | Device | None = None,
        **keywords: Any,
    ) -> None:
        """Runs `grid` workgroups, each of `workgroup` threads or `subgroups` subgroups (by default, one).

        `grid="resident"` fills the device once. `occupancy=n` has the compiler leave room for `n` workgroups on each
        processor, unless the kernel takes a keyword of that name itself.
        """
        options, counts = Options.of(workgroup, subgroups, cluster, self._pop("occupancy", keywords)), as_grid(grid)
        given = (*arguments, *keywords.values())
        items, others = repeats.split(given)
        read = self._fingerprint(arguments, keywords) if others else fingerprint(self._function)
        key: list[Any] = [(self._token, counts, options, device, *keywords, *map(type, given)), read]
        repeat, places = repeats.find(key, items)
        if repeat is not None and repeat.run(items, places):
            return
        call = _Call(self, arguments, keywords)
        placement = Placement([call.items[position] for position in call.arrays], device)
        chosen = placement.device
        placeholders, values = call.bind(placement.bring(), chosen.target)
        specialization = call.specialize(self, placeholders, options, chosen.target)
        routine, program = specialization.launch(values, counts, chosen, placement.stream), specialization.load(chosen)
        # An encoded array is several of the program's arguments, so their numbers are not the arrays'.
        arrays = itertools.accumulate(isinstance(value, Matrix) for value in values)
        owners = [count - 1 for count, value in zip(arrays, values, strict=True) for _ in flatten([value])]
        written = [owners[number] for number in program.interface.written]
        placement.send_back(written)
        if key and not placement.has_copies and (positions := self._positions(call, arguments, keywords)) is not None:
            repeat = repeats.Repeat(routine, placement, items, positions, [positions[number] for number in written])
            repeats.remember(key, items, repeat)

    def _role(self, name: str, argument: object) -> object:
        annotation = self._signature.parameters[name].annotation
        if self._roles[name] is UNRESOLVED:  # its module may have defined the name since
            self._roles[name] = role_of(annotation, self._function, {})
        if self._roles[name] is not UNRESOLVED:
            return self._roles[name]
        if is_number(argument):
            context.warn(
                f"`{name}: {annotation}` in `{self.__name__}` is ignored, since that name cannot be found; "
                "define it in the module, or write coopmat's own type"
            )
        return None

    def _fingerprint(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Hashable:
        """Of what it reads of the arguments that have no sketch."""
        constants = [None if repeats.sketcher_of(each) else each for each in (*arguments, *keywords.values())]
        count = len(arguments)
        return fingerprint(self._function, constants[:count], dict(zip(keywords, constants[count:], strict=True)))

    def _pop(self, option: str, keywords: dict[str, Any]) -> Any:
        """Takes out an option of the launch, unless the kernel's own parameters would take it."""
        if option not in keywords or option in self._signature.parameters:
            return None
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._signature.parameters.values())
        return None if takes_any else keywords.pop(option)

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
        options = Options.of(workgroup, subgroups, cluster, self._pop("occupancy", keywords))
        call, chosen = _Call(self, arguments, keywords), as_target(target)
        arrays = [call.items[position] for position in call.arrays]
        tensors = [
            each._tensor if isinstance(each, Spec) else (framework_of(each) or NUMPY).adopt(each) for each in arrays
        ]
        placeholders, _ = call.bind(tensors, chosen)
        specialization = call.specialize(self, placeholders, options, chosen)
        return CompiledKernel(codegen.generate(specialization.trace(chosen)), specialization.types)


@overload
def kernel(function: Callable[..., None], *, fast_math: bool = False) -> Kernel: ...


@overload
def kernel(*, fast_math: bool = False) -> Callable[[Callable[..., None]], Kernel]: ...


def kernel(function: Callable[..., None] | None = None, *, fast_math: bool = False) -> Any:
    """Makes a function a `Kernel`. With `fast_math`, its math functions and divisions are the hardware's estimates."""
    if function is None:
        return functools.partial(Kernel, fast_math=fast_math)
    return Kernel(function, fast_math=fast_math)
