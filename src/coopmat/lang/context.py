"""The kernel being traced."""

from __future__ import annotations

import os
import sys
import sysconfig
import warnings
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from coopmat.dtypes import DType, float32
from coopmat.errors import CompileError, Location, TargetLimitError
from coopmat.ir import Buffer, Geometry, Mbarriers, ops
from coopmat.ir.builder import Builder
from coopmat.ir.facts import Facts
from coopmat.ir.types import INT32
from coopmat.targets import Feature, Target

if TYPE_CHECKING:
    from coopmat.lang.blocks import Team
    from coopmat.lang.trace.containers import Contents
    from coopmat.lang.trace.jumps import Exit
    from coopmat.lang.trace.limits import Pace
    from coopmat.lang.trace.outer import Outer

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_ROOMS = ("tiles", "api", "launch", "runtime", "lang", "quant", "ir", "targets", "dtypes.py", "errors.py")
_MACHINERY = tuple(os.path.join(_PACKAGE, room) for room in _ROOMS)
# The one part of the machinery that is written with the language's own `for` and `if`.
_MICRO_KERNELS = os.path.join(_PACKAGE, "tiles", "cores")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@lru_cache(maxsize=1024)
def is_kernel_code(file: str) -> bool:
    """Whether functions in this file are part of a kernel, rather than the machinery that it calls."""
    if file.startswith(_MICRO_KERNELS):
        return True
    if file.startswith((*_MACHINERY, os.path.dirname(np.__file__) + os.sep, "<frozen ")):
        return False
    return not file.startswith(_STANDARD_LIBRARY + os.sep) or "-packages" in file


def is_standard(module: str) -> bool:
    """Whether a module is Python's own, and not a user's of the same name."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or not is_kernel_code(file)


@lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    """Whether it is neither Python's, nor coopmat's, nor an array library's."""
    libraries = (f"-packages{os.sep}{name}{os.sep}" for name in ("cupy", "jax", "torch"))
    return (
        is_kernel_code(file) and not file.startswith(_PACKAGE + os.sep) and not any(map(file.__contains__, libraries))
    )


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def locate_user() -> Location:
    """The innermost line of a user's that is running, in a kernel or outside one."""
    frame = _users_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else ops.NOWHERE


def warn(message: str) -> None:
    """At the user's line."""
    frame, level = sys._getframe(), 1
    users = _users_frame()
    while frame.f_back is not None and frame is not users:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def locate() -> Location:
    """The line of the kernel that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_kernel_code(frame.f_code.co_filename):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else ops.NOWHERE


class Trace:
    def __init__(
        self, target: Target, geometry: Geometry, default_float: DType = float32, fast_math: bool = False
    ) -> None:
        self.target = target
        self.geometry = geometry
        self.builder = Builder(locate)
        # The type of a Python float that has no neighbour to take one from.
        self.default_float = default_float
        # Whether math functions and divisions may be the hardware's estimates.
        self.fast_math = fast_math
        # What the kernel's report says of the choices made while tracing.
        self.notes: list[str] = []
        # Whether an array argument has 64-bit sizes.
        self.has_long_axis = False
        # Each `mul_add` of the user's, and the values that make up its result.
        self.products: list[tuple[Location, list[ops.Value]]] = []
        self.shared_bytes = 0
        # For `limits`: the passes unrolled so far, the loops under way, and calls within calls by the id of their code.
        self.passes = 0
        self.paces: list[Pace] = []
        self.recursive_calls: dict[int, int] = {}
        self.scratch: dict[tuple[DType, int, int], Buffer] = {}
        self.exits: list[Exit] = []
        # Objects that must stay as they are, by id, and the line that made it so.
        self.sealed: dict[int, tuple[Contents, Location]] = {}
        # The objects that stand for whichever of several a path chose, by id.
        self.copies: dict[int, object] = {}
        self.outer: Outer
        # Why a name lost its value, for the error if it is used.
        self.unbound: dict[str, str] = {}
        # The threads that hold tiles, in a kernel that has any.
        self.team: Team | None = None
        self._leaves: dict[object, ops.Value] = {}

    def note(self, text: str) -> None:
        """Adds a line to the kernel's report, once however often the code that says it is traced."""
        if text not in self.notes:
            self.notes.append(text)

    def require(self, feature: Feature) -> None:
        if not self.target.has(feature):
            raise TargetLimitError(f"{self.target.name} does not have {feature.value}")

    def require_whole_groups(self, lanes: int) -> None:
        if self.geometry.threads % lanes:
            raise CompileError(
                f"this needs a workgroup that is a multiple of {lanes} threads, not {self.geometry.threads}"
            )

    def reserve(self, item: Buffer | Mbarriers) -> None:
        self.shared_bytes += item.nbytes
        if self.shared_bytes > self.target.max_shared_bytes:
            raise TargetLimitError(
                f"this brings shared memory to {self.shared_bytes:,} bytes, "
                f"and {self.target.name} allows {self.target.max_shared_bytes:,}"
            )

    def leaf(self, value: ops.Builtin | ops.Parameter, known: Facts) -> ops.Value:
        """The one instance of a builtin or launch parameter, or a constant if it has only one value."""
        if known.low == known.high:
            return self.builder.constant(known.low, value.type)
        value.facts = known
        return self._leaves.setdefault(ops.attributes(value), value)

    @property
    def leaves(self) -> list[ops.Value]:
        """The builtins and launch parameters that have been asked for."""
        return list(self._leaves.values())

    def builtin(self, name: Any, count: int) -> ops.Value:
        return self.leaf(ops.Builtin(INT32, name), Facts(0, count - 1))


active: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    trace = active.get(None)
    if trace is None:
        raise CompileError("this can only be used inside a `@coopmat.kernel`", locate())
    return trace


def builder() -> Builder:
    return current().builder
