"""Runs a product again without checking or planning it, when only the addresses of its arrays have changed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from coopmat.api.arguments import Arguments
from coopmat.api.call import Call, is_hazard, new_result
from coopmat.api.frameworks import Framework, framework_of
from coopmat.api.numbers import is_number
from coopmat.api.placement import stream_for
from coopmat.cache import Recent
from coopmat.dtypes import DType
from coopmat.errors import CoopmatError
from coopmat.lang.fingerprint import fingerprint
from coopmat.matmul.pipeline import Routine
from coopmat.quant.tensor import Encoded, Matrix, flatten
from coopmat.runtime import Device, Tensor
from coopmat.runtime.registry import chosen_by_environment


class _Repeat(NamedTuple):
    routine: Routine
    device: Device
    shape: tuple[int, ...]
    dtype: DType


_repeats: Recent[_Repeat] = Recent(1024)


def _layout(tensor: Matrix) -> Hashable:
    return (*tensor[:2], *map(_layout, tensor.planes)) if isinstance(tensor, Encoded) else tensor[1:]


class Signature:
    """Everything that decides what a call does, except where its arrays are."""

    def __init__(self, choice: Hashable, arguments: Arguments) -> None:
        a, b, c, alpha, beta, epilogue, epilogue_args, out, *options, device = arguments
        self._out = out
        self._arrays: list[Any] = []
        self._frameworks: list[Framework] = []
        self._tensors: list[Tensor] = []
        self._key: Hashable = None
        if not isinstance(epilogue_args, tuple | list):
            return
        try:
            layouts = tuple([self._describe(each) for each in (a, b, c, alpha, beta, *epilogue_args, out)])
            key = (choice, layouts, epilogue and fingerprint(epilogue), *options, device or chosen_by_environment())
            self._repeat = _repeats.find(key)
        except (CoopmatError, TypeError, ValueError):  # the long way round will say what is wrong, or cope
            return
        self._key = key

    def _describe(self, item: Any) -> object:
        if item is None or is_number(item):
            return type(item), repr(item)
        framework = framework_of(item)
        if framework is None:
            raise TypeError
        tensor = framework.adopt(item)
        self._arrays.append(item)
        self._frameworks.append(framework)
        self._tensors.append(tensor)
        return framework, tensor.memory.device or getattr(item, "_device", None), _layout(tensor)

    def remember(self, routine: Routine, call: Call) -> None:
        reads_all = len(call.operands.arrays) == len(self._tensors) + (self._out is None)
        if self._key is not None and call.device is not None and call.is_in_place and reads_all:
            repeat = _Repeat(routine, call.device, call.shape, call.precision.result)
            _repeats.get(self._key, lambda: repeat)

    def replay(self) -> Any:
        """The result, or None if the call must go the long way."""
        if self._key is None or self._repeat is None:
            return None
        routine, device, shape, dtype = self._repeat
        inputs, stream = self._tensors, stream_for(self._frameworks, self._tensors, device)
        if self._out is None:
            framework, result = new_result(self._arrays, shape, dtype, device, stream)
            out = framework.adopt(result)
            if out.offset:
                return None
        else:
            *inputs, out = inputs
            if is_hazard(out, inputs):
                return None
            self._frameworks[-1].note_write(self._out)
        routine.run([each.memory for each in flatten([*inputs[:2], out, *inputs[2:]])], stream)
        return framework.finish(result) if self._out is None else self._out
