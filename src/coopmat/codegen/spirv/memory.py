"""Buffers, and the accesses to them.

SPIR-V has no pointer casts, so a buffer is declared as an array once for each size of access. Global buffers
share a binding that way. Shared arrays can do so only under an explicit layout; otherwise each is an array of
its narrowest access, and wider ones are split.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from coopmat import dtypes, ir
from coopmat.codegen.code import Names
from coopmat.codegen.spirv import lanes
from coopmat.codegen.spirv.induction import Progressions
from coopmat.codegen.spirv.lanes import Lane
from coopmat.codegen.spirv.module import Module
from coopmat.codegen.spirv.ordering import global_ordering, places
from coopmat.codegen.spirv.spec import Capability, Decoration, MemoryAccess, MemorySemantics, Op, Scope, StorageClass
from coopmat.codegen.spirv.terms import Local, Term, by_kind
from coopmat.dtypes import DType, float32, int32, uint32
from coopmat.ir import Buffer, Type, ops
from coopmat.ir.types import UINT32

_WORD = 4
_STORAGE = {"global": StorageClass.StorageBuffer, "shared": StorageClass.Workgroup, "private": StorageClass.Function}
# What an array of 1- or 2-byte elements needs.
_SMALL_TYPES = {1: Capability.Int8, 2: Capability.Int16}
_SMALL_GLOBAL = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}
_SMALL_EXPLICIT = {
    1: Capability.WorkgroupMemoryExplicitLayout8BitAccessKHR,
    2: Capability.WorkgroupMemoryExplicitLayout16BitAccessKHR,
}
_FLOAT_ADD = {"global": "shaderBufferFloat32AtomicAdd", "shared": "shaderSharedFloat32AtomicAdd"}
_WIDE_ATOMICS = {"global": "shaderBufferInt64Atomics", "shared": "shaderSharedInt64Atomics"}
_ATOMICS = {
    "add": (Op.AtomicFAddEXT, Op.AtomicIAdd, Op.AtomicIAdd),
    "minimum": (None, Op.AtomicSMin, Op.AtomicUMin),
    "maximum": (None, Op.AtomicSMax, Op.AtomicUMax),
    "and": (Op.AtomicAnd,) * 3,
    "or": (Op.AtomicOr,) * 3,
    "xor": (Op.AtomicXor,) * 3,
    "exchange": (Op.AtomicExchange,) * 3,
}


class _Array(NamedTuple):
    """One declaration of a buffer."""

    buffer: Buffer
    variable: int
    element: Type
    # The bytes of the buffer that an element stands for.
    unit: int
    # Whether the variable is a structure around the array.
    wrapped: bool


def _without_offset(index: ops.Value, ratio: int) -> tuple[ops.Value, int]:
    """An index as a base and a constant number of units. Unrolled accesses then share one address."""
    match index:
        case ops.Binary(operator="add", right=ops.Constant(value=int(offset))):
            if offset % ratio == 0 and (not index.wraps or abs(offset) < 1 << 24):
                return index.left, offset // ratio
    return index, 0


class Memory:
    def __init__(
        self, module: Module, kernel: ir.Kernel, overlapping: Collection[int], scalar: Callable[[ops.Value], Term]
    ) -> None:
        self._module, self._kernel, self._scalar = module, kernel, scalar
        self._names = Names()
        self._arrays: dict[tuple[Buffer, int], _Array] = {}
        self._bindings = {buffer: number for number, buffer in enumerate(kernel.buffers("global"))}
        self._aliases = {buffer for buffer in self._bindings if buffer.argument in overlapping}
        if not self._aliases & kernel.written:
            self._aliases = set()
        self._ordering = global_ordering(kernel, overlapping)
        # Buffers of f32 that are held as integers, so that they can be added to by compare and exchange.
        self._exchanged = {
            each.buffer
            for each in kernel.operations
            if isinstance(each, ops.Atomic)
            and each.type.dtype is float32
            and not module.offers(_FLOAT_ADD[each.buffer.space])
        }
        # Indices that a loop keeps up to date.
        self._cursors: dict[ops.Value, Local] = {}
        self._explicit, self._shared_units = self._plan_shared()

    # ---- Declarations

    def _size(self, access: ops.Access) -> int:
        """The bytes that it moves at once, or for a matrix that it is aligned to."""
        type = ops.moved(access)
        if isinstance(access, ops.MatrixLoad | ops.MatrixStore):
            assert type.fragment
            length = type.fragment[0]._shape_of(type.fragment[1])[not access.column_major]
            return min(self._kernel.target.fragment_alignment, length * type.dtype.itemsize)
        return type.nbytes

    def _plan_shared(self) -> tuple[bool, dict[Buffer, int]]:
        """Whether to use an explicit layout, and each shared array's unit without one."""
        everywhere = list(places(self._kernel.body))
        accesses = [
            (operation, in_loop)
            for operation, _, _, in_loop in everywhere
            if isinstance(operation, ops.Access) and operation.buffer.space == "shared"
        ]
        units: dict[Buffer, int] = {}
        for access, _ in accesses:
            size = self._size(access)
            size = size if size >= _WORD or self._module.offers(_SMALL_TYPES[size]) else _WORD
            units[access.buffer] = min(size, units.get(access.buffer, size))
        for access, _ in accesses:
            if isinstance(access, ops.Atomic):  # which takes at least a word, even to change half of it
                units[access.buffer] = max(units[access.buffer], _WORD)
        # Drivers are tuned for plain arrays, so those stay unless they would split an access where time is spent.
        has_loops = any(place.in_loop for place in everywhere)
        splits = any(
            self._size(access) > units[access.buffer]
            for access, in_loop in accesses
            if isinstance(access, ops.Load | ops.Store) and (in_loop or not has_loops)
        )
        return splits and self._module.offers(Capability.WorkgroupMemoryExplicitLayoutKHR), units

    def _array(self, buffer: Buffer, size: int) -> _Array:
        """The declaration that serves accesses of `size` bytes."""
        needs: list[Capability] = []
        if buffer.space == "private":
            unit = buffer.dtype.itemsize
        elif buffer.space == "shared" and not self._explicit:
            unit = self._shared_units[buffer]
        elif size >= _WORD:
            unit = size
        else:
            needs = [_SMALL_TYPES[size], (_SMALL_GLOBAL if buffer.space == "global" else _SMALL_EXPLICIT)[size]]
            unit, needs = (size, needs) if self._module.offers(*needs) else (_WORD, [])
        if (buffer, unit) not in self._arrays:
            self._module.require(*needs)
            self._arrays[buffer, unit] = array = self._declare(buffer, unit)
            self._module.name(array.variable, self._names.fresh(buffer.name))
        return self._arrays[buffer, unit]

    def _declare(self, buffer: Buffer, unit: int) -> _Array:
        module, storage = self._module, _STORAGE[buffer.space]
        held = uint32 if buffer in self._exchanged else lanes.register_type(Type(buffer.dtype)).dtype
        if unit < _WORD and buffer.space != "private":
            held = dtypes.integer(8 * unit, signed=False)
        element = Type(held, max(1, unit // held.itemsize))
        length = max(1, -(-buffer.size * buffer.dtype.itemsize // unit))
        if buffer.space == "global":
            writable = buffer in self._kernel.written or buffer in self._aliases
            variable = self.bind(
                module.block([(module.array(element, laid_out=True), 0)], writable=writable), self._bindings[buffer]
            )
        elif buffer.space == "shared" and self._explicit:
            module.require(Capability.WorkgroupMemoryExplicitLayoutKHR)
            member = (module.array(element, length, laid_out=True), self._kernel.shared_offsets[buffer])
            variable = module.variable(storage, module.block([member]))
            module.decorate(variable, Decoration.Aliased)
        else:
            return _Array(buffer, module.variable(storage, module.array(element, length)), element, unit, False)
        return _Array(buffer, variable, element, unit, True)

    def bind(self, block: int, binding: int) -> int:
        variable = self._module.variable(StorageClass.StorageBuffer, block)
        self._module.decorate(variable, Decoration.DescriptorSet, 0)
        self._module.decorate(variable, Decoration.Binding, binding)
        return variable

    def mark_aliases(self) -> None:
        """Once all accesses are written: a compiler takes two variables for different memory unless it is told."""
        for buffer in self._bindings:
            arrays = [array for array in self._arrays.values() if array.buffer is buffer]
            if buffer in self._aliases or (buffer in self._kernel.written and len(arrays) > 1):
                for array in arrays:
                    self._module.decorate(array.variable, Decoration.Aliased)

    # ---- Addresses

    def _in_units(self, array: _Array, count: ops.Value, extra: int = 0) -> Term:
        """`count` elements of the buffer as elements of the array, plus `extra`."""
        ratio = array.unit // array.buffer.dtype.itemsize
        if isinstance(count, ops.Constant):
            return Term.constant(self._module, int(count.value) // ratio + extra, Type(int32))
        count, offset = _without_offset(count, ratio)
        cursor, extra = self._cursors.get(count), extra + offset
        result = (cursor.get() if cursor else self._scalar(count)) >> ratio.bit_length() - 1
        # Indices are signed, and a buffer is below 4 GiB, so only a count of bytes can need more than 32 bits.
        result = result.cast(int32) if array.unit > 1 else result
        return result + extra if extra else result

    def follow(self, loop: ops.For) -> list[tuple[Local, Term]]:
        """Starts a cursor for each global load whose index advances evenly. Gives each with what a round adds."""
        progressions, cursors = Progressions(loop, self._scalar), []
        for load in loop.body:
            if isinstance(load, ops.Load) and load.buffer.space == "global":
                base, _ = _without_offset(load.index, load.type.lanes)
                first, step = progressions.of(base) or (None, None)
                if first and step and base not in self._cursors:
                    self._cursors[base] = Local.holding(first)
                    cursors.append((self._cursors[base], step))
        return cursors

    def _pointer(self, array: _Array, index: ops.Value, extra: int = 0) -> int:
        member = [self._module.constant(0, Type(int32))] if array.wrapped else []
        position = self._in_units(array, index, extra)
        return self._module.access(_STORAGE[array.buffer.space], array.element, array.variable, *member, position.id)

    def _bit_offset(self, dtype: DType, index: ops.Value) -> Term:
        return (self._scalar(index).cast(uint32) & _WORD // dtype.itemsize - 1) * dtype.bits

    def _coherence(self, buffer: Buffer, direction: MemoryAccess) -> list[int]:
        """The memory operands without which a barrier would not pass a value from one thread to another."""
        if buffer.space == "shared" or buffer in self._ordering.buffers:
            far = buffer.space == "global" and self._kernel.has_ordered_atomics
            scope = self._module.constant(Scope.QueueFamily if far else Scope.Workgroup)
            return [direction | MemoryAccess.NonPrivatePointer, scope]
        return []

    # ---- Accesses

    def load(self, load: ops.Load) -> list[Term]:
        """The registers of its result, whatever its guard."""
        type, array = load.type, self._array(load.buffer, load.type.nbytes)
        coherence = self._coherence(load.buffer, MemoryAccess.MakePointerVisible)
        pieces = [
            Term.emit(self._module, Op.Load, array.element, self._pointer(array, load.index, piece), *coherence)
            for piece in range(max(1, type.nbytes // array.unit))
        ]
        if array.unit > type.nbytes:
            return [pieces[0] >> self._bit_offset(type.dtype, load.index)]
        if array.unit < _WORD:
            part = Type(type.dtype, array.unit // type.dtype.itemsize)
            parts = [lane for piece in pieces for lane in lanes.from_registers([piece.cast(uint32)], part)]
            return lanes.registers(parts, type)
        return [each.bitcast(lanes.register_type(type)) for piece in pieces for each in piece.components()]

    def store(self, store: ops.Store, value: Sequence[Lane]) -> None:
        type, array = store.value.type, self._array(store.buffer, store.value.type.nbytes)
        if array.unit > type.nbytes:
            # Other threads may be writing the rest of this word.
            (word,), shift = lanes.registers(value, type), self._bit_offset(type.dtype, store.index)
            pointer, mask = self._pointer(array, store.index), word.like((1 << 8 * type.nbytes) - 1)
            self._atomically(Op.AtomicAnd, store.buffer, pointer, ~(mask << shift))
            self._atomically(Op.AtomicOr, store.buffer, pointer, (word & mask) << shift)
            return
        count, held = array.unit // type.dtype.itemsize, array.element.dtype
        coherence = self._coherence(store.buffer, MemoryAccess.MakePointerAvailable)
        for piece in range(type.lanes // count):
            registers = lanes.registers(value[piece * count : (piece + 1) * count], type)
            data = Term.vector([each.cast(held) if held.is_narrow else each.bitcast(held) for each in registers])
            self._module.do(Op.Store, self._pointer(array, store.index, piece), data.id, *coherence)

    def atomic(self, atomic: ops.Atomic) -> Term:
        """Atomics themselves are relaxed, with a fence before them to release and one after them to acquire."""
        if atomic.releases:
            self._fence(atomic.buffer, MemorySemantics.Release)
        old = self._update(atomic)
        if atomic.acquires:
            self._fence(atomic.buffer, MemorySemantics.Acquire)
        return old

    def _fence(self, buffer: Buffer, order: MemorySemantics) -> None:
        semantics = order | MemorySemantics.UniformMemory | MemorySemantics.WorkgroupMemory
        self._module.do(Op.MemoryBarrier, self._scope(buffer), self._module.constant(semantics))

    def _scope(self, buffer: Buffer) -> int:
        return self._module.constant(Scope.Workgroup if buffer.space == "shared" else Scope.QueueFamily)

    def _update(self, atomic: ops.Atomic) -> Term:
        buffer, value, dtype = atomic.buffer, self._scalar(atomic.value), atomic.type.dtype
        pointer = self._pointer(self._array(buffer, max(dtype.itemsize, _WORD)), atomic.index)
        if dtype.is_narrow:
            return self._exchange_half(atomic, pointer)
        if buffer in self._exchanged:
            return self._add_by_exchange(buffer, pointer, value)
        if dtype is float32:
            self._module.require(Capability.AtomicFloat32AddEXT, _FLOAT_ADD[buffer.space])
        elif dtype.bits == 64:
            self._module.require(Capability.Int64Atomics, _WIDE_ATOMICS[buffer.space])
        if atomic.expected is not None:
            return self._atomically(Op.AtomicCompareExchange, buffer, pointer, value, self._scalar(atomic.expected))
        return self._atomically(by_kind(dtype, _ATOMICS[atomic.operator]), buffer, pointer, value)

    def _atomically(self, opcode: Op, buffer: Buffer, pointer: int, *values: Term) -> Term:
        module, scope = self._module, self._scope(buffer)
        semantics = [module.constant(MemorySemantics.Relaxed)] * max(1, len(values))
        type = values[0].type if values else UINT32
        return Term.emit(module, opcode, type, pointer, scope, *semantics, *(value.id for value in values))

    def _add_by_exchange(self, buffer: Buffer, pointer: int, value: Term) -> Term:
        seen = Local.holding(self._atomically(Op.AtomicLoad, buffer, pointer))
        with self._module.loop() as loop:
            expected = seen.get()
            total = (expected.bitcast(float32) + value).bitcast(uint32)
            seen.set(found := self._atomically(Op.AtomicCompareExchange, buffer, pointer, total, expected))
            self._module.leave_unless(found.compare("not_equal", expected).id, loop)
        return seen.get().bitcast(float32)

    def _exchange_half(self, atomic: ops.Atomic, pointer: int) -> Term:
        """By way of the word that holds it, again and again while only the other half changes."""
        assert atomic.expected is not None
        buffer, shift = atomic.buffer, self._bit_offset(atomic.type.dtype, atomic.index)
        expected, value = (self._scalar(each) & 0xFFFF for each in (atomic.expected, atomic.value))
        seen = Local.holding(self._atomically(Op.AtomicLoad, buffer, pointer))
        with self._module.loop() as loop:
            word = seen.get()
            self._module.leave_unless((word >> shift & 0xFFFF).equals(expected).id, loop)
            new = word ^ (expected ^ value) << shift
            seen.set(found := self._atomically(Op.AtomicCompareExchange, buffer, pointer, new, word))
            self._module.leave_unless(found.compare("not_equal", word).id, loop)
        return seen.get() >> shift

    def matrix_operands(self, access: ops.MatrixLoad | ops.MatrixStore) -> tuple[int, list[int]]:
        """The pointer, and what follows it. The stride counts the array's elements, whatever the matrix holds."""
        dtype = access.buffer.dtype
        array = self._array(access.buffer, self._size(access) if lanes.is_packed(dtype) else dtype.itemsize)
        loads = isinstance(access, ops.MatrixLoad)
        direction = MemoryAccess.MakePointerVisible if loads else MemoryAccess.MakePointerAvailable
        layout = self._module.constant(access.column_major, Type(int32))
        if isinstance(access.pitch, ops.Constant):
            stride = self._module.constant(int(access.pitch.value) * dtype.itemsize // array.unit)
        else:
            stride = self._in_units(array, access.pitch).cast(uint32).id
        return self._pointer(array, access.index), [layout, stride, *self._coherence(access.buffer, direction)]

    def barrier(self, barrier: ops.Barrier) -> None:
        scope = self._module.constant(Scope.Subgroup if barrier.scope == "subgroup" else Scope.Workgroup)
        semantics = MemorySemantics.AcquireRelease | MemorySemantics.WorkgroupMemory
        if barrier in self._ordering.barriers:
            semantics |= MemorySemantics.UniformMemory
        if barrier.scope == "subgroup" and self._kernel.target.software:
            # Its lanes are those of one CPU instruction, and lavapipe would make the whole workgroup wait.
            self._module.do(Op.MemoryBarrier, scope, self._module.constant(semantics))
        else:
            self._module.do(Op.ControlBarrier, scope, scope, self._module.constant(semantics))
