"""Subgroup operations, and opaque fragments in wgpu's and Dawn's dialects."""

from __future__ import annotations

import math

from coopmat.codegen.wgsl.control import Control
from coopmat.dtypes import float16, float32
from coopmat.errors import TargetLimitError
from coopmat.ir import Type, ops
from coopmat.targets.webgpu import DAWN_MATRICES, WGPU_MATRICES

_REDUCTIONS = {"add": "subgroupAdd", "minimum": "subgroupMin", "maximum": "subgroupMax"}
_DAWN_ROLES = {"a": "left", "b": "right", "acc": "result"}
_WGPU_ROLES = {"a": "A", "b": "B", "acc": "C"}


def _is_zero(value: ops.Value) -> bool:
    return isinstance(value, ops.Constant) and value.type.dtype.encode(value.value) == 0


class Cooperative(Control):
    def write_shuffle(self, operation: ops.Shuffle) -> None:
        # `subgroupBroadcast` takes only a constant lane.
        function = "subgroupShuffleXor" if operation.mode == "xor" else "subgroupShuffle"
        self.define(operation, [f"{function}({self.word(operation.value)}, u32({self.literal(operation.lane)}))"])

    def write_subgroup_reduce(self, operation: ops.SubgroupReduce) -> None:
        self.define(operation, [f"{_REDUCTIONS[operation.operator]}({self.word(operation.value)})"])

    def write_ballot(self, operation: ops.Ballot) -> None:
        votes = self.let(f"subgroupBallot({self.word(operation.condition)})")
        self.known[operation] = [f"{votes}.{part}" for part in "xyzw"[: operation.type.lanes]]

    @property
    def _is_dawn(self) -> bool:
        return DAWN_MATRICES in self.extensions

    def type_name(self, type: Type) -> str:
        if type.fragment is None:
            return super().type_name(type)
        config, role = type.fragment
        rows, columns = config._shape_of(role)
        if self._is_dawn and not config.saturating:
            return f"subgroup_matrix_{_DAWN_ROLES[role]}<{type.dtype}, {columns}, {rows}>"
        if WGPU_MATRICES in self.extensions and rows == columns in (8, 16) and type.dtype in (float16, float32):
            return f"coop_mat{rows}x{columns}<{type.dtype}, {_WGPU_ROLES[role]}>"
        raise TargetLimitError(f"{self.kernel.target.name} has no WGSL type for {config}")

    def prepare_fills(self) -> None:
        """wgpu can only construct a zero matrix. Other fills scale a tile of ones, which this writes."""
        fills = [it for it in self.kernel.operations if isinstance(it, ops.MatrixFill) and not _is_zero(it.value)]
        if self._is_dawn or not fills:
            return
        for (dtype, size), fill in {(each.type.dtype, _elements(each.type)): each for each in fills}.items():
            name = _ones(fill.type)
            self.declare_shared(name, f"array<{dtype}, {size}>", size * dtype.itemsize, fill)
            step = self.kernel.geometry.threads
            self.line(f"for (var at = local_index; at < {size}; at += {step}) {{ {name}[at] = 1; }}")
        self.line("workgroupBarrier();")

    def write_matrix_fill(self, operation: ops.MatrixFill) -> None:
        type, name = operation.type, self.type_name(operation.type)
        if _is_zero(operation.value):
            self.define(operation, [f"{name}()"])
            return
        scalar = self.word(operation.value)
        if type.dtype is float16:
            scalar = self.split_halves(scalar)[0]
        elif type.dtype.is_narrow and type.dtype.is_signed:
            scalar = f"extractBits(i32({scalar}), 0, {type.dtype.bits})"
        if self._is_dawn:
            self.define(operation, [f"{name}({scalar})"])
        else:
            ones = self.let(f"coopLoadT<{name}>(&{_ones(type)}[0], {math.isqrt(_elements(type))}u)")
            self.define(operation, [f"{ones} * {scalar}"])

    def _tile(self, operation: ops.MatrixLoad | ops.MatrixStore) -> tuple[str, str, str]:
        """The address, the pitch, and how the dialect spells the order."""
        array = self.arrays[operation.buffer]
        unit = array.cell.holds(ops.moved(operation).dtype)
        # Through a name, since a constant that is out of range does not compile even where it is never reached.
        start, pitch = (self.let(f"u32({self.quotient(each, unit)})") for each in (operation.index, operation.pitch))
        if self._is_dawn:
            return f"&{array.name}, {start}", pitch, "col_major" if operation.column_major else "row_major"
        return f"&{array.name}[{start}]", pitch, "" if operation.column_major else "T"

    def write_matrix_load(self, operation: ops.MatrixLoad) -> None:
        (address, pitch, order), name = self._tile(operation), self.type_name(operation.type)
        function = f"subgroupMatrixLoad<{name}, {order}>" if self._is_dawn else f"coopLoad{order}<{name}>"
        self.define(operation, [f"{function}({address}, {pitch})"])

    def write_matrix_store(self, operation: ops.MatrixStore) -> None:
        (address, pitch, order), matrix = self._tile(operation), self.word(operation.value)
        if self._is_dawn:
            self.line(f"subgroupMatrixStore<{order}>({address}, {matrix}, {pitch});")
        else:
            self.line(f"coopStore{order}({matrix}, {address}, {pitch});")

    def write_matrix_mul_add(self, operation: ops.MatrixMulAdd) -> None:
        function = "subgroupMatrixMultiplyAccumulate" if self._is_dawn else "coopMultiplyAdd"
        self.define(operation, [f"{function}({', '.join(map(self.word, ops.operands(operation)))})"])


def _elements(type: Type) -> int:
    assert type.fragment is not None
    return math.prod(type.fragment[0]._shape_of(type.fragment[1]))


def _ones(type: Type) -> str:
    return f"ones_{_elements(type)}_of_{type.dtype}"
