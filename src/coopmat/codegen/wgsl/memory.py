"""Variables, arrays and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from coopmat import ir
from coopmat.codegen.listing import word_type
from coopmat.codegen.wgsl.arithmetic import Arithmetic
from coopmat.codegen.wgsl.cells import Cell, choose_cell
from coopmat.codegen.wgsl.text import mask, reinterpret
from coopmat.dtypes import float16, int32
from coopmat.errors import TargetLimitError
from coopmat.ir import Buffer, Type, ops
from coopmat.targets.webgpu import NAGA

_ATOMICS = {
    "add": "atomicAdd", "minimum": "atomicMin", "maximum": "atomicMax",
    "and": "atomicAnd", "or": "atomicOr", "xor": "atomicXor", "exchange": "atomicExchange",
}  # fmt: skip
# WebGPU counts each workgroup variable as a multiple of this.
_SHARED_GRANULE = 16


@dataclass(eq=False)
class Array:
    """A WGSL variable that holds one buffer, or several global ones that are the same memory."""

    name: str
    buffers: Sequence[Buffer]
    cell: Cell
    written: bool

    @property
    def length(self) -> int:
        """In cells; 0 for a global array."""
        return -(-self.buffers[0].size // self.cell.holds(self.buffers[0].dtype))

    @property
    def type_name(self) -> str:
        return f"array<{self.cell}, {self.length}>" if self.length else f"array<{self.cell}>"


@dataclass
class _Window:
    """The cells that some accesses reach from one base, and the name of the first one's clamped index."""

    first: int
    last: int
    start: str = ""


def _split(index: ops.Value, unit: int) -> tuple[ops.Value | None, int]:
    """`index` as a base plus a constant, one of which `unit` divides. Unrolled accesses then share an address."""
    if isinstance(index, ops.Constant):
        return None, int(index.value)
    if isinstance(index, ops.Binary) and index.operator == "add" and isinstance(index.right, ops.Constant):
        offset = int(index.right.value)
        if offset % unit == 0 or index.left.facts.divisor >= unit:
            return index.left, offset
    return index, 0


class Memory(Arithmetic):
    def __init__(self, kernel: ir.Kernel, groups: Sequence[Sequence[Buffer]]) -> None:
        super().__init__(kernel)
        accesses: dict[Buffer, list[ops.Access]] = {}
        for operation in kernel.operations:
            if isinstance(operation, ops.Access):
                accesses.setdefault(operation.buffer, []).append(operation)

        def array(buffers: Sequence[Buffer]) -> Array:
            cell = choose_cell([access for buffer in buffers for access in accesses[buffer]], kernel.target)
            written = buffers[0].space != "global" or not kernel.written.isdisjoint(buffers)
            return Array(self.names.fresh(buffers[0].name), buffers, cell, written)

        self.bindings = [array(group) for group in groups]
        local = [array([buffer]) for buffer in (*kernel.buffers("shared"), *kernel.buffers("private"))]
        self.arrays = {buffer: each for each in (*self.bindings, *local) for buffer in each.buffers}
        self._windows: dict[ops.Access, _Window] = {}
        self.shared_bytes = 0
        for each in local:
            buffer = each.buffers[0]
            if buffer.space == "shared":
                self.declare_shared(each.name, each.type_name, buffer.size * buffer.dtype.itemsize)
            else:
                self.line(f"var {each.name}: {each.type_name};")

    def declare_shared(self, name: str, type_name: str, nbytes: int, user: ops.Operation | None = None) -> None:
        declaration, target = f"var<workgroup> {name}: {type_name};", self.kernel.target
        if declaration not in self.declarations:
            self.require(declaration)
            self.shared_bytes += -(-nbytes // _SHARED_GRANULE) * _SHARED_GRANULE
        if self.shared_bytes > target.max_shared_bytes:
            raise TargetLimitError(
                f"in WGSL this needs shared memory of its own, which brings the total to {self.shared_bytes:,} "
                f"bytes, and {target.name} allows {target.max_shared_bytes:,}",
                user.location if user else None,
            )

    def write_assign(self, operation: ops.Assign) -> None:
        self.assign(self.known[operation.variable], self.literals(operation.value))

    # ---- Addresses

    def quotient(self, index: ops.Value, unit: int, plus: int = 0) -> str:
        """`index // unit + plus`, for a power of two."""
        (base, offset), shift = _split(index, unit), unit.bit_length() - 1
        constant = offset // unit + plus
        if base is None:
            return f"{constant}i"
        text = f"({self.word(base)} >> {shift})" if shift else self.word(base)
        return f"{text} {'+' if constant > 0 else '-'} {abs(constant)}" if constant else text

    def _digit(self, index: ops.Value, unit: int, count: int, plus: int = 0) -> str:
        """`index // unit % count + plus`, for powers of two."""
        base, offset = _split(index, unit * count)
        if base is None or base.facts.divisor >= unit * count:
            return str(offset // unit % count + plus)
        return f"extractBits(u32({self.word(base)}), {unit.bit_length() - 1}, {count.bit_length() - 1})" + (
            f" + {plus}" if plus else ""
        )

    def _reach(self, access: ops.Access) -> tuple[ops.Value | None, int, int]:
        """The base of an access, and its first and last cells, counted from the base's."""
        unit = self.arrays[access.buffer].cell.holds(access.buffer.dtype)
        base, offset = _split(access.index, unit)
        return base, offset // unit, (offset + ops.moved(access).lanes - 1) // unit

    def share_clamps(self, run: Sequence[ops.Operation]) -> None:
        """Lets the accesses of a run that has no jump clamp their common base once, and not each index.

        They all happen or none does, so a sound kernel's base leaves room for every one of them.
        """
        windows: dict[tuple[Buffer, ops.Value], _Window] = {}
        for access in run:
            if isinstance(access, ops.Load | ops.Store) and access.guard is None:
                base, first, last = self._reach(access)
                if base is not None:
                    window = windows.setdefault((access.buffer, base), _Window(first, last))
                    window.first, window.last = min(window.first, first), max(window.last, last)
                    self._windows[access] = window

    def _cell(self, access: ops.Access, plus: int = 0) -> str:
        """Global arrays are left to the host's checks. The rest are clamped, unless known to be in range."""
        array, known = self.arrays[access.buffer], access.index.facts
        unit = array.cell.holds(access.buffer.dtype)
        if not array.length or (known.low >= 0 and known.high // unit + plus < array.length):
            return f"{array.name}[{self.quotient(access.index, unit, plus)}]"
        window, (_, first, _) = self._windows.get(access), self._reach(access)
        if window is None or (room := array.length - 1 - (window.last - window.first)) < 0:
            return f"{array.name}[min(u32({self.quotient(access.index, unit, plus)}), {array.length - 1})]"
        if not window.start:
            window.start = self.let(f"min(u32({self.quotient(access.index, unit, window.first - first)}), {room})")
        distance = first - window.first + plus
        return f"{array.name}[{window.start}{f' + {distance}' if distance else ''}]"

    def _places(self, access: ops.Access, type: Type) -> tuple[list[str], int]:
        """The references that cover an access, and the number of scalars in each."""
        cell = self.arrays[access.buffer].cell
        unit = cell.per_scalar(type.dtype)
        scalars = -(-type.lanes // unit)
        if scalars >= cell.width:
            return [self._cell(access, plus) for plus in range(scalars // cell.width)], cell.width
        whole = self._cell(access)
        return [f"{whole}[{self._digit(access.index, unit, cell.width, plus)}]" for plus in range(scalars)], 1

    def _shift(self, access: ops.Access) -> str:
        """The bit of its word at which a narrow access starts."""
        dtype = access.buffer.dtype
        digit = self._digit(access.index, 1, 32 // dtype.bits)
        return f"{int(digit) * dtype.bits}u" if digit.isdecimal() else f"({digit} * {dtype.bits})"

    def join_halves(self, low: str, high: str) -> str:
        if NAGA in self.extensions:
            return f"pack2x16float(vec2f(vec2<f16>({low}, {high})))"
        return f"bitcast<u32>(vec2<f16>({low}, {high}))"

    def split_halves(self, word: str) -> list[str]:
        pair = self.let(
            f"vec2<f16>(unpack2x16float({word}))" if NAGA in self.extensions else f"bitcast<vec2<f16>>({word})"
        )
        return [f"{pair}.x", f"{pair}.y"]

    # ---- Accesses

    def write_load(self, operation: ops.Load) -> None:
        if operation.guard is None:
            self.known[operation] = self._load(operation)
            return
        self.known[operation] = self.declare(operation.type)
        with self.braces(f"if {self.literal(operation.guard)}"):
            self.assign(self.known[operation], self._load(operation))

    def _load(self, operation: ops.Load) -> list[str]:
        type, cell = operation.type, self.arrays[operation.buffer].cell
        places, width = self._places(operation, type)
        loaded = [self.let(f"atomicLoad(&{place})" if cell.atomic else place) for place in places]
        scalars = loaded if width == 1 else [f"{each}.{part}" for each in loaded for part in "xyzw"[:width]]
        if cell.scalar is float16:
            halves = zip(scalars[::2], scalars[1::2] or ["0"], strict=True)
            return [self.let(self.join_halves(*pair)) for pair in halves]
        if not cell.packed and type.dtype.is_narrow and type.lanes > 1:
            return [self.let(word) for word in self.pack(scalars, type.dtype.bits)]
        if cell.packed and type.nbytes < 4:
            return [self.let(f"({scalars[0]} >> {self._shift(operation)}) & {mask(8 * type.nbytes)}")]
        return [reinterpret(scalar, cell.scalar, word_type(type.dtype)) for scalar in scalars]

    def write_store(self, operation: ops.Store) -> None:
        if operation.guard is None:
            self._store(operation)
        else:
            with self.braces(f"if {self.literal(operation.guard)}"):
                self._store(operation)

    def _store(self, operation: ops.Store) -> None:
        value, type, cell = operation.value, operation.value.type, self.arrays[operation.buffer].cell
        places, width = self._places(operation, type)
        if cell.scalar is float16:
            scalars = [half for word in self.words(value) for half in self.split_halves(word)]
        elif not cell.packed:
            scalars = self.lanes(value) if type.lanes > 1 else self.literals(value)
        elif type.nbytes < 4:
            # Each of these leaves the word's other bytes, which other threads may be storing, as they are.
            shift = self.let(self._shift(operation))
            self.line(f"atomicAnd(&{places[0]}, ~({mask(8 * type.nbytes)} << {shift}));")
            self.line(f"atomicOr(&{places[0]}, {self.literal(value)} << {shift});")
            return
        else:
            scalars = [reinterpret(word, word_type(type.dtype), cell.scalar) for word in self.literals(value)]
        for at, place in enumerate(places):
            data = scalars[at] if width == 1 else f"{cell}({', '.join(scalars[at * width : (at + 1) * width])})"
            self.line(f"atomicStore(&{place}, {data});" if cell.atomic else f"{place} = {data};")

    def _exchange_half(self, operation: ops.Atomic) -> None:
        """By way of the word that holds it, again and again while only the other half changes."""
        assert operation.expected is not None
        pointer, shift, expected = f"&{self._cell(operation)}", self.let(self._shift(operation)), operation.expected
        seen = self.var(f"atomicLoad({pointer})", "seen")
        old = f"(({seen} >> {shift}) & {mask(16)})"
        with self.braces("loop"):
            self.line(f"if {old} != {self.literal(expected)} {{ break; }}")
            new = f"{seen} ^ (({old} ^ {self.literal(operation.value)}) << {shift})"
            attempt = self.let(f"atomicCompareExchangeWeak({pointer}, {seen}, {new})")
            self.line(f"if {attempt}.exchanged {{ break; }}")
            self.line(f"{seen} = {attempt}.old_value;")
        self.define(operation, [old])

    def write_atomic(self, operation: ops.Atomic) -> None:
        if operation.type.dtype.is_narrow:
            self._exchange_half(operation)
            return
        name, dtype, scalar = operation.operator, operation.type.dtype, self.arrays[operation.buffer].cell.scalar
        pointer, value = f"&{self._cell(operation)}", self.word(operation.value)
        # A signed array that shares its binding with an unsigned one has unsigned cells.
        ordered_otherwise = name in ("minimum", "maximum") and dtype is int32 and scalar is not int32
        if name in _ATOMICS and not dtype.is_float and not ordered_otherwise:
            call = f"{_ATOMICS[name]}({pointer}, {reinterpret(value, dtype, scalar)})"
            self.define(operation, [reinterpret(call, scalar, dtype)])
            return
        seen = self.var(f"atomicLoad({pointer})", "seen")
        old = reinterpret(seen, scalar, dtype)
        with self.braces("loop"):
            if operation.expected is not None:
                self.line(f"if {old} != {self.literal(operation.expected)} {{ break; }}")
            else:
                value = f"{old} + {value}" if name == "add" else f"{name[:3]}({old}, {value})"
            attempt = self.let(f"atomicCompareExchangeWeak({pointer}, {seen}, {reinterpret(value, dtype, scalar)})")
            self.line(f"if {attempt}.exchanged {{ break; }}")
            self.line(f"{seen} = {attempt}.old_value;")
        self.define(operation, [old])
