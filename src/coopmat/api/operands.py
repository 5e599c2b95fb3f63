"""Checks the arguments of a product, puts them on one device, and hands the result back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from coopmat import runtime
from coopmat.api.array import Array
from coopmat.api.creation import as_array_dtype, check_writable
from coopmat.api.frameworks import NUMPY, OURS, Framework, as_array, framework_of
from coopmat.api.kernel import as_number, is_number, number_type
from coopmat.api.placement import Placement
from coopmat.api.spec import Spec
from coopmat.dtypes import DType, Number, as_dtype, float32, float64
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.lang.fingerprint import fingerprint
from coopmat.matmul import precision as precisions
from coopmat.matmul.copying import copy
from coopmat.matmul.epilogue import Epilogue
from coopmat.matmul.problem import Problem, normalize, result_shape
from coopmat.runtime import Argument, Device, Tensor, transfer
from coopmat.targets import Target


class Settings(NamedTuple):
    """The arguments that a plan keeps."""

    epilogue: Callable[..., Any] | None
    out_dtype: object
    acc_dtype: object
    precision: str


def _factor(name: str, value: Any, dtype: DType) -> Number:
    if not is_number(value) or isinstance(number := as_number(value), complex):
        raise OperandTypeError(f"{name} must be a real number, not {type(value).__name__}")
    if dtype.is_float:
        return float(number)
    if not math.isfinite(number) or number != int(number):
        raise OperandValueError(f"{name}={value} is not a whole number, and the sum is {dtype}; pass a float acc_dtype")
    return int(number)


def is_hazard(out: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether writing `out` could change an input that is still to be read. `a` and `b` come first.

    The others may be `out` itself, since each of their elements is read only by the thread that then writes it.
    """
    return any(
        out.may_overlap(each) and (number < 2 or not each.is_same_view(out)) for number, each in enumerate(inputs)
    )


def new_result(
    arrays: Iterable[Any], shape: tuple[int, ...], dtype: DType, device: Device, stream: int
) -> tuple[Framework, Any]:
    """An array of the kind of the first that is not ours."""
    for each in arrays:
        if not isinstance(each, Array):
            framework = framework_of(each) or NUMPY
            return framework, framework.empty(shape, dtype, each)
    return OURS, Array(device._empty(shape, dtype, stream), device)


class Call:
    """One product's arguments. Nothing of the caller's is written until the pipeline runs."""

    def __init__(
        self,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any,
        beta: Any,
        epilogue_args: Sequence[Any],
        out: Any,
        settings: Settings,
        device: str | Device | None,
        *,
        target: Target | None = None,
        planning: bool = False,
        planned: Problem | None = None,
    ) -> None:
        self.settings = settings
        if not isinstance(epilogue_args, tuple | list):
            raise OperandTypeError("epilogue_args must be a tuple; write `(bias,)` for one argument")
        if not callable(settings.epilogue) and (settings.epilogue is not None or epilogue_args):
            raise OperandTypeError("epilogue must be a function, and epilogue_args need one")
        if out is not None and framework_of(out) is None and not isinstance(out, Spec):
            raise OperandTypeError(f"out must be an array, not {type(out).__name__}")
        # A plan that reads `c` keeps reading it, and a later `beta` of zero is honoured as it runs.
        ignored = is_number(beta) and beta == 0 and not (planning or (planned and planned.epilogue.adds))
        adds = c is not None and not ignored
        given = (
            {"a": a, "b": b}
            | ({"c": c} if adds else {})
            | {f"epilogue_args[{n}]": x for n, x in enumerate(epilogue_args)}
        )
        extra_names = list(given)[2:]
        numbers = {name: given.pop(name) for name in extra_names if is_number(given[name])}
        arrays = {name: each if isinstance(each, Spec) else as_array(each, name) for name, each in given.items()}
        tensors = self._place(arrays | ({} if out is None else {"out": out}), device, target, planning)

        shape = result_shape(tensors["a"].shape, tensors["b"].shape)
        self.precision = self._precision(tensors)
        if out is not None:
            if tensors["out"].shape != shape:
                raise OperandValueError(f"out has shape {tensors['out'].shape}, and the result has {shape}")
            check_writable(tensors["out"], "out")
        for name in arrays.keys() - {"a", "b"}:
            tensors[name].broadcast_to(shape, name)
        alpha, beta = (
            _factor(*each, self.precision.epilogue)
            for each in (("alpha", alpha), ("beta", beta if c is not None else 0))
        )
        self._check_signs(alpha, beta, tensors.get("c"), numbers.get("c", 0))
        self.epilogue = Epilogue(settings.epilogue, settings.epilogue and fingerprint(settings.epilogue), adds)

        self._framework: Framework = OURS
        self.shape, self.inputs = shape, list(tensors.values())[: len(arrays)]
        self._result, self._destination = out, tensors.pop("out", None)
        if self.device is not None and not self.is_abstract:
            tensors = dict(zip(tensors, self._placement.bring(len(tensors)), strict=True))
        tensors |= {name: tensors[name].broadcast_to(shape) for name in extra_names if name in tensors}
        if out is None and not planning:
            assert self.device is not None
            self._framework, self._result = new_result(
                arrays.values(), shape, self.precision.result, self.device, self.stream
            )
            self._destination = self._framework.adopt(self._result)
        self._written = self._choose_output(shape, tensors)

        default = float64 if self.precision.sum is float64 else float32
        declared = dict(zip(extra_names, planned.extras, strict=False)) if planned else {}
        self._scalars = [number_type(name, value, declared.get(name), default) for name, value in numbers.items()]
        extras: list[Argument] = [
            tensors[name] if name in tensors else as_number(numbers[name]) for name in extra_names
        ]
        self.operands = normalize(tensors["a"], tensors["b"], self._written, alpha, beta, extras)

    def _place(
        self, arrays: dict[str, Any], device: str | Device | None, target: Target | None, planning: bool
    ) -> dict[str, Tensor]:
        real = {name: each for name, each in arrays.items() if not isinstance(each, Spec)}
        self.is_abstract = target is not None or len(real) < len(arrays)
        if self.is_abstract and not planning:
            raise OperandTypeError("a Spec holds no data; it stands for an array only in `plan` and `compile`")
        self.device: Device | None = None
        self.stream = 0
        if target is None:
            self._placement = Placement(list(real.values()), device if real else runtime.device(device))
            self.device, self.stream, target = (
                self._placement.device,
                self._placement.stream,
                self._placement.device.target,
            )
            adopted = dict(zip(real, self._placement.tensors, strict=True))
        else:
            adopted = {name: (framework_of(each) or NUMPY).adopt(each) for name, each in real.items()}
        self.target = target
        return {name: each._tensor if isinstance(each, Spec) else adopted[name] for name, each in arrays.items()}

    def _precision(self, tensors: dict[str, Tensor]) -> precisions.Precision:
        settings, out = self.settings, tensors.get("out")
        wanted = None if settings.out_dtype is None else as_array_dtype(settings.out_dtype)
        if out is not None and wanted not in (None, out.dtype):
            raise OperandTypeError(f"out is {out.dtype}, but the result is to be {wanted}")
        total = None if settings.acc_dtype is None else as_dtype(settings.acc_dtype)
        return precisions.resolve(
            tensors["a"].dtype, tensors["b"].dtype, out.dtype if out else wanted, total, settings.precision
        )

    def _check_signs(self, alpha: Number, beta: Number, c: Tensor | None, constant: Number) -> None:
        """Negative terms wrap in an unsigned sum, which is harmless only if an integer of its width is stored."""
        total, result = self.precision.sum, self.precision.result
        negative = min(alpha, beta, constant) < 0 or (c is not None and c.dtype.is_signed)
        if (
            total.kind == "unsigned"
            and negative
            and (result.is_float or result.bits > total.bits or self.settings.epilogue)
        ):
            raise OperandValueError(f"negative terms would wrap in a sum of {total}; pass a signed acc_dtype")

    def _choose_output(self, shape: tuple[int, ...], inputs: dict[str, Tensor]) -> Tensor:
        """The destination itself, unless it is elsewhere or would be written while still being read."""
        out, device = self._destination, self.device
        if device is None or self.is_abstract:
            return out or Spec(shape, self.precision.result)._tensor
        if out is not None and out.memory.device is device._home and not is_hazard(out, list(inputs.values())):
            return out
        return device._empty(shape, self.precision.result, self.stream)

    @property
    def is_in_place(self) -> bool:
        """Whether its kernels use the caller's own memory throughout."""
        pairs = zip(self.inputs, (each for each in self.operands.arrays if each is not self.operands.out), strict=True)
        return self._written is self._destination and all(given.memory is used.memory for given, used in pairs)

    def problem(self) -> Problem:
        return Problem.of(self.operands, self._scalars, self.epilogue, self.precision, self.target)

    def finish(self) -> Any:
        out, written, device = self._destination, self._written, self.device
        assert out is not None and device is not None
        if written is not out and out.memory.device is device._home:
            copy(written, out, device, self.stream)
        elif written is not out:
            transfer.download(written, out, self.stream)
        return self._framework.finish(self._result)
