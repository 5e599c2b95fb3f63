"""Fragments and their products, each subgroup's by itself.

An opaque fragment is held like any other, in a layout of the simulator's own that no kernel can observe.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from coopmat import dtypes, ir
from coopmat.dtypes import DType, tfloat32
from coopmat.ir import ops
from coopmat.simulation.agents import Agent
from coopmat.simulation.arithmetic import regrouped, truncated
from coopmat.simulation.fusing import narrowed
from coopmat.simulation.ordering import Array, Kind
from coopmat.simulation.shadow import Access
from coopmat.simulation.steps import Step, executes, prepares, step_of
from coopmat.targets import MmaConfig, Role, codes

_ROLES: tuple[Role, ...] = ("a", "b", "acc")


class Arrangement:
    """Converts between the registers of `width` threads and one matrix for each group of `lanes`."""

    def __init__(self, shape: tuple[int, int], rows: Array, columns: Array, width: int) -> None:
        """`rows` and `columns` give each register's place, with shape (elements, lanes)."""
        self.shape, (self.length, lanes) = shape, rows.shape
        self.rows, self.columns = (np.tile(each, width // lanes) for each in (rows, columns))
        self._places = (np.arange(width) // lanes * shape[0] + self.rows) * shape[1] + self.columns
        self._registers = np.empty((width // lanes, *shape), np.intp)
        self._registers.flat[self._places.ravel()[::-1]] = np.arange(self._places.size)[::-1]

    def matrices(self, registers: Any) -> Array:
        complete = registers if registers.ndim else np.full(self.rows.shape, registers)
        matrices: Array = complete.take(self._registers)
        return matrices

    def registers(self, matrices: Array) -> Array:
        registers: Array = matrices.take(self._places)
        return registers


@lru_cache(maxsize=512)
def arrangement(config: MmaConfig, role: Role, lanes: int, width: int) -> Arrangement:
    """For wgmma, whose rows are spread over four subgroups, it is the arrangement of the first one's 16 rows."""
    shape = config._shape_of(role)
    if (layouts := config._layouts or config._probed) is None:
        flat = np.arange(-(-math.prod(shape) // lanes) * lanes).reshape(-1, lanes) % math.prod(shape)
        return Arrangement(shape, *np.divmod(flat, shape[1]), width)
    layout = getattr(layouts, role)
    rows, columns = layout.coordinates(*np.meshgrid(np.arange(lanes), np.arange(layout.length)))
    rows, columns = (np.broadcast_to(each, (layout.length, lanes)) for each in (rows, columns))
    return Arrangement((shape[0] * lanes // layout.lane_count, shape[1]), rows, columns, width)


def widened(operand: Array, config: MmaConfig) -> Array:
    """Doubles hold every product of narrower numbers exactly. tf32 units ignore an f32's low bits."""
    return (truncated(operand, tfloat32.mantissa_bits) if config.a_dtype is tfloat32 else operand).astype(np.float64)


def accumulated(product: Array, addend: Array, config: MmaConfig) -> Array:
    """Their sum, rounded once."""
    total, dtype = product + addend.astype(np.float64), config.acc_dtype
    if dtype.is_integer:
        total = (np.clip(total, *dtype.bounds) if config.saturating else total).astype(np.int64)
    result: Array = narrowed(total, dtype)
    return result


@cache
def values_of(format: DType) -> Array:
    """The value of each byte."""
    if format in dtypes.FLOATS:
        return np.arange(256, dtype=np.uint8).view(format.numpy).astype(np.float64)
    return np.array([codes.decode(format, code) for code in range(256)])


def _scaled(agent: Agent, operation: ops.LaneMulAdd, a: Array, b: Array) -> tuple[Array, Array]:
    """The operands of a block-scaled product, decoded and scaled."""
    config = operation.config
    assert config.scale_dtype and config.scale_block and operation.a_scales and operation.b_scales
    scale_values, blocks = values_of(config.scale_dtype), np.arange(config.k) // config.scale_block

    def decode(rows: Array, format: DType, scales: ops.Value) -> Array:
        rows = rows.view(np.uint8)
        if config._packs_pairs:
            rows = np.stack([rows & 15, rows >> 4], axis=-1).reshape(*rows.shape[:-1], -1)
        elif format.bits == 4:
            rows = rows >> 2
        row = np.arange(rows.shape[1])
        words = agent.seat.everyone.pick(agent.values[scales]).reshape(len(rows), -1)[:, row % 8 * 4 + row // 8]
        values: Array = values_of(format)[rows] * scale_values[words[..., None] >> 8 * blocks & 255]
        return values

    return decode(a, config.a_dtype, operation.a_scales), decode(b.mT, config.b_dtype, operation.b_scales).mT


def _product(config: MmaConfig) -> Step:
    # Hashing a configuration is slow, so each step looks its arrangements up once.
    found: list[Sequence[Arrangement]] = []

    def step(agent: Agent, operation: ops.LaneMulAdd | ops.MatrixMulAdd) -> None:
        agent.require_whole_subgroups(operation, "a matrix product")
        if not found:
            found.append([arrangement(config, role, agent.seat.subgroup_size, agent.seat.width) for role in _ROLES])
        (left, right, total), values = found[0], agent.values
        a, b = left.matrices(values[operation.a]), right.matrices(values[operation.b])
        if config.scale_dtype and isinstance(operation, ops.LaneMulAdd):
            a, b = _scaled(agent, operation, a, b)
        else:
            a, b = widened(a, config), widened(b, config)
        result = accumulated(total.registers(a @ b), values[operation.c], config)
        values[operation] = result[0] if config._layouts and total.length == 1 else result

    return step


@prepares(ops.LaneMulAdd)
def _lane_mul_add(operation: ops.LaneMulAdd) -> Step:
    return _product(operation.config)


# ---- Opaque fragments


def _opaque(agent: Agent, type: ir.Type) -> Arrangement:
    assert type.fragment
    return arrangement(*type.fragment, agent.seat.subgroup_size, agent.seat.width)


@prepares(ops.MatrixMulAdd)
def _matrix_mul_add(operation: ops.MatrixMulAdd) -> Step:
    assert operation.type.fragment
    return _product(operation.type.fragment[0])


@executes(ops.MatrixFill)
def _fill(agent: Agent, operation: ops.MatrixFill) -> None:
    agent.require_whole_subgroups(operation, "the filling of an opaque fragment")
    value = agent.require_uniform(operation, operation.value, "the value that fills an opaque fragment")
    agent.values[operation] = np.full(_opaque(agent, operation.type).rows.shape, value)


@executes(ops.MatrixElements)
def _take_apart(agent: Agent, operation: ops.MatrixElements) -> None:
    agent.values[operation] = agent.values[operation.matrix]


@executes(ops.MatrixOfElements)
def _put_together(agent: Agent, operation: ops.MatrixOfElements) -> None:
    agent.require_whole_subgroups(operation, "the making of an opaque fragment")
    shape = _opaque(agent, operation.type).rows.shape
    agent.values[operation] = np.broadcast_to(agent.values[operation.vector], shape)


def _elements(agent: Agent, operation: ops.MatrixLoad | ops.MatrixStore, type: ir.Type) -> Array:
    agent.require_whole_subgroups(operation, "the load or store of an opaque fragment")
    layout, lanes, itemsize = _opaque(agent, type), agent.active, type.dtype.itemsize
    line = layout.shape[0 if operation.column_major else 1]
    alignment = min(agent.launch.kernel.target.fragment_alignment // itemsize, line)
    index = lanes.pick(agent.require_uniform(operation, operation.index, "an opaque fragment's address"))
    pitch = lanes.pick(agent.require_uniform(operation, operation.pitch, "an opaque fragment's pitch"))
    wrong = (index % alignment != 0) | (pitch % alignment != 0) | (pitch < line)
    if np.count_nonzero(wrong):
        first = wrong.argmax()
        text = (
            f"moves a fragment at element {index[first]} with a pitch of {pitch[first]}; "
            f"{agent.launch.kernel.target.name} needs both to be multiples of {alignment} elements "
            f"({alignment * itemsize} bytes), and a pitch of at least {line}"
        )
        raise agent.error(operation, "forbidden fragment address", text, lanes.indices[first])
    outer, inner = (layout.columns, layout.rows) if operation.column_major else (layout.rows, layout.columns)
    elements: Array = lanes.pick(outer) * pitch + (lanes.pick(inner) + index)
    return elements


@executes(ops.MatrixLoad)
def _load(agent: Agent, operation: ops.MatrixLoad) -> None:
    elements = _elements(agent, operation, operation.type)
    loaded = agent.memory[operation.buffer].load(Access.by(agent, operation, Kind.FRAGMENT), elements)
    agent.values[operation] = agent.active.spread(loaded)


@executes(ops.MatrixStore)
def _store(agent: Agent, operation: ops.MatrixStore) -> None:
    elements, value = _elements(agent, operation, operation.value.type), agent.values[operation.value]
    agent.memory[operation.buffer].store(Access.by(agent, operation, Kind.FRAGMENT), elements, agent.active.pick(value))


@prepares(ops.MatrixMap)
def _map(operation: ops.MatrixMap) -> Step:
    body = [(step_of(each), each) for each in operation.body]
    used = [operation.result, *(operand for each in operation.body for operand in ops.operands(each))]
    captured = [each for each in dict.fromkeys(used) if each not in (*operation.body, *operation.elements)]

    def step(agent: Agent, operation: ops.MatrixMap) -> None:
        agent.require_whole_subgroups(operation, "arithmetic on an opaque fragment")
        for operand in captured:
            agent.require_uniform(operation, operand, "a scalar in arithmetic on an opaque fragment")
        values = agent.values
        result = values[operation] = np.empty_like(values[operation.matrices[0]])
        for register in range(len(result)):
            for element, matrix in zip(operation.elements, operation.matrices, strict=True):
                values[element] = values[matrix][register]
            for inner_step, inner in body:
                inner_step(agent, inner)
            result[register] = values[operation.result]

    return step


# ---- ldmatrix and stmatrix


@lru_cache(maxsize=64)
def _block_places(blocks: int, transposed: bool, width: int) -> tuple[Array, Array]:
    """For each piece that a thread moves, the thread that names its row and its byte offset in that row."""
    thread, block = np.arange(width), np.arange(blocks)[:, None]
    first, lane = thread - thread % 32, thread % 32
    if not transposed:
        return first + 8 * block + lane // 4, lane % 4 * 4
    half = np.arange(2 * blocks)[:, None]
    return first + 8 * (half // 2) + lane % 4 * 2 + half % 2, lane // 4 * 2


def _block_pieces(agent: Agent, operation: ops.LoadMatrices | ops.StoreMatrices, blocks: int) -> tuple[Array, int]:
    """Where each executing thread's pieces start, and their elements."""
    agent.require_whole_subgroups(operation, "ldmatrix" if isinstance(operation, ops.LoadMatrices) else "stmatrix")
    namers, offsets = _block_places(blocks, operation.transposed, agent.seat.width)
    itemsize, rows = operation.buffer.dtype.itemsize, agent.seat.everyone.pick(agent.values[operation.index])
    return agent.active.pick(rows[namers] + offsets // itemsize), (2 if operation.transposed else 4) // itemsize


@executes(ops.LoadMatrices)
def _load_matrices(agent: Agent, operation: ops.LoadMatrices) -> None:
    starts, width = _block_pieces(agent, operation, operation.type.lanes)
    loaded = agent.memory[operation.buffer].load(Access.by(agent, operation), starts, width)
    elements = loaded if width == 1 else loaded.swapaxes(0, 1).reshape(-1, agent.active.count)
    words = agent.active.spread(regrouped(elements, np.dtype(np.uint32)))
    agent.values[operation] = words if len(words) > 1 else words[0]


@executes(ops.StoreMatrices)
def _store_matrices(agent: Agent, operation: ops.StoreMatrices) -> None:
    starts, width = _block_pieces(agent, operation, operation.value.type.lanes)
    elements = regrouped(agent.active.pick(agent.values[operation.value]), operation.buffer.dtype.numpy)
    pieces = elements if width == 1 else elements.reshape(len(starts), width, -1).swapaxes(0, 1)
    agent.memory[operation.buffer].store(Access.by(agent, operation), starts, pieces, width)
