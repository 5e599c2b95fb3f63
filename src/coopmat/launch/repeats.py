"""Runs a call again without checking or planning it, when only the places of its arrays have changed.

A call that has gone the long way leaves a `Repeat`, under a key that holds all else that decided what it did. The
first time that one meets some places, on some stream, it adopts the arrays and checks them as the long way does. It
then keeps its launches with their addresses filled in, so that the next such call only looks them up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from coopmat.cache import Bounded
from coopmat.dtypes import DType
from coopmat.launch.arrays import Sketch
from coopmat.launch.frameworks import NUMPY, OURS, Framework, Recognizer, framework_of
from coopmat.launch.placement import Placement
from coopmat.quant.tensor import Matrix, planes_of
from coopmat.runtime import Device, Memory, Routine
from coopmat.runtime.program import Bound
from coopmat.runtime.recording import current as _recording
from coopmat.runtime.registry import chosen_by_environment

Sketcher = Callable[[Any], Sketch]

# Keys hold no operand. Whatever is forgotten goes the long way once more.
_repeats: Bounded[Repeat] = Bounded(2048)
_launches: Bounded[list[Bound]] = Bounded(8192)
_sketchers: Bounded[Sketcher | None] = Bounded(256)


def _sketch_number(number: Any) -> Sketch:
    return (type(number), repr(number)), None  # since 1 == 1.0 == True, and 0.0 == -0.0


def _sketch_scalar(number: np.generic) -> Sketch:
    return (number.dtype, number.tobytes()), None


def sketcher_of(item: object) -> Sketcher | None:
    """None unless it is an array, a number or None."""
    kind = type(item)
    if kind in _sketchers:
        return _sketchers.get(kind)
    sketcher: Sketcher | None
    if framework := framework_of(item):
        sketcher = framework.sketch
    elif item is None or kind in (bool, int, float):
        sketcher = _sketch_number
    else:
        sketcher = _sketch_scalar if isinstance(item, np.generic) else None
    _sketchers.put(kind, sketcher)
    return sketcher


def split(given: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Those that have a sketch, and the others."""
    if all(map(_sketchers.get, map(type, given))):
        return given, ()
    return [each for each in given if sketcher_of(each)], [each for each in given if not sketcher_of(each)]


def find(key: list[Any], items: Sequence[Any]) -> tuple[Repeat | None, list[object]]:
    """Completes `key`, which starts as the call's settings, or empties it if such a call cannot be repeated.

    Gives the call's `Repeat` if it has one, and the places of the items.
    """
    places = []
    try:
        for item in items:
            layout, place = (_sketchers.get(type(item)) or sketcher_of(item))(item)  # type: ignore[misc]
            key.append(layout)
            places.append(place)
        return _repeats.get(tuple(key)), places
    except Exception:  # the long way will say what is wrong, or cope
        key.clear()
        return None, places


def remember(key: list[Any], items: Sequence[Any], repeat: Repeat) -> None:
    """For a call whose kernels used the arrays among these items where they lie."""
    arrays = [(framework, items[position]) for position, framework in repeat.arrays]
    if key and all(each is OURS or each.adopt(array).address == each.address(array) for each, array in arrays):
        _repeats.put(tuple(key), repeat)


class Result(NamedTuple):
    """The array that each call makes, on the device of `like`."""

    framework: Framework
    shape: tuple[int, ...]
    dtype: DType
    like: Any

    def allocator(self, device: Device) -> Callable[[int], Any]:
        """It takes a stream, which other frameworks know for themselves."""
        framework, shape, dtype, like = self
        if framework is OURS:
            kind = type(like)
            return lambda stream: kind(device._empty(shape, dtype, stream), device)
        allocate = framework.allocator(shape, dtype, like)
        return lambda stream: allocate()


class Repeat:
    """A routine, and how to feed it from a call's items.

    `arrays` are their positions in the order of the routine's memories, which end with the `result` if there is one.
    `is_safe` is given their tensors, and says whether the routine may run on them where they now lie.
    """

    def __init__(
        self,
        routine: Routine,
        placement: Placement,
        items: Sequence[Any],
        arrays: Sequence[int],
        written: Sequence[int],
        result: Result | None = None,
        is_safe: Callable[[list[Matrix]], bool] | None = None,
    ) -> None:
        self._routine, self._device, self._is_safe = routine, routine.device, is_safe
        self._find_stream, self._environment = placement.find_stream, placement.environment
        self.arrays = [(position, framework_of(items[position]) or OURS) for position in arrays]
        self._written = [(position, each.note_write) for position, each in self.arrays if position in written]
        self._ours = [position for position, each in self.arrays if each is OURS and self._device._home is not None]
        adopted = (framework.adopt(items[position]) for position, framework in self.arrays)
        self._offsets = [plane.offset for each in adopted for plane in planes_of(each)] + [0] * (result is not None)
        self._framework: Framework | None = None
        self._gives_scalar = result is not None and result.framework is NUMPY and not result.shape
        if result is not None:
            self._framework, self._allocate = result.framework, result.allocator(self._device)

    def __deepcopy__(self, memo: object) -> Repeat:
        return self

    def recognizer(self, items: Sequence[Any]) -> Recognizer | None:
        """A quicker way than `find` to the places of items like these, if there is one."""
        first, *others = (framework for _, framework in self.arrays)
        return first.recognizer(items) if others == [first] * (len(items) - 1) else None

    def run(self, items: Sequence[Any], places: list[object]) -> Any:
        """The new array, or True if it makes none; or None, with nothing done, if the call must go the long way."""
        if self._environment is not None and self._environment != (chosen_by_environment() or ""):
            return None
        device, routine, stream = self._device, self._routine, self._find_stream()
        result: Any = True
        if self._framework is not None:
            try:
                places.append(self._framework.address(result := self._allocate(stream)))
            except Exception:  # the long way will say why
                return None
        if not device._binds or _recording.tape is not None:
            if (memories := self._adopt(items, result)) is None:
                return None
            for position, note_write in self._written:
                note_write(items[position])
            routine.run(memories, stream)
            return result[()] if self._gives_scalar else result
        scratch = device._borrow(routine.scratch_bytes, stream) if routine.scratch_bytes else None
        scratch_address = scratch.address if scratch else 0
        launches = _launches.get(key := (self, stream, scratch_address, *places))
        if launches is None:
            if (memories := self._adopt(items, result)) is None:
                return None
            _launches.put(key, launches := routine.bind([each.address for each in memories], scratch_address, stream))
        if stream or self._ours:
            device._claim(stream, [each for position in self._ours for each in items[position]._memories], routine)
        for position, note_write in self._written:
            note_write(items[position])
        for launch in launches:
            launch()
        if scratch:
            device._hand_back(scratch)
        return result[()] if self._gives_scalar else result

    def _adopt(self, items: Sequence[Any], result: Any) -> list[Memory] | None:
        tensors: list[Matrix] = [framework.adopt(items[position]) for position, framework in self.arrays]
        for (position, framework), tensor in zip(self.arrays, tensors, strict=True):
            if framework is not OURS and tensor.address != framework.address(items[position]):  # type: ignore[union-attr]
                return None  # it is a copy, which will not be there next time
        if self._is_safe is not None and not self._is_safe(tensors):
            return None
        if self._framework is not None:
            tensors.append(self._framework.adopt(result))
        planes = [plane for each in tensors for plane in planes_of(each)]
        return [each.memory for each in planes] if [each.offset for each in planes] == self._offsets else None
