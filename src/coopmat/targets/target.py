"""What an architecture offers, as data."""

from __future__ import annotations

import dataclasses
import enum
import sys
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from coopmat import dtypes
from coopmat.dtypes import DType, as_dtype
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.targets.codes import as_format
from coopmat.targets.functions import ESTIMATES, LACKING
from coopmat.targets.mma import Kind, MmaConfig, emulated_layouts

Language = Literal["cuda", "hip", "metal", "spirv", "wgsl", "llvm"]


class Feature(enum.Enum):
    """Something that only some targets have. The value is how messages name it."""

    AMX = "AMX"
    ASYNC_COPY = "asynchronous copies"
    CLUSTERS = "clusters"
    FLOAT16_WIDENING = "an exact conversion from f16, though perhaps none to it"
    FLOAT64 = "64-bit floats"
    FLOAT64_MATH = "64-bit exp, log, pow, erf and trigonometry"
    FRAGMENT_ELEMENTS = "element access to opaque fragments"
    INT64 = "64-bit integers"
    LDMATRIX = "ldmatrix"
    MBARRIER = "mbarriers"
    NAMED_BARRIERS = "named barriers"
    OVERLAPPED_LAUNCH = "overlapped launches"
    PREFETCH = "prefetching"
    PRINT = "printing"
    REGISTER_REALLOCATION = "register reallocation"
    STMATRIX = "stmatrix"
    TCGEN05 = "tcgen05"
    TMA = "TMA"
    UNALIGNED_VECTORS = "vector accesses at any element"
    WGMMA = "wgmma"
    WIDE_ATOMICS = "64-bit atomics"


_BYTES = (dtypes.int8, dtypes.uint8)
_FLOAT8 = (dtypes.float8_e4m3, dtypes.float8_e5m2)
_EMULATED_TYPES = (
    *((dtype, dtype, dtypes.float32) for dtype in dtypes.FLOATS if 16 <= dtype.bits <= 32),
    *((dtype, dtype, dtype) for dtype in (dtypes.float16, dtypes.float64, dtypes.int32, dtypes.int64)),
    *((a, b, dtypes.float32) for a in _FLOAT8 for b in _FLOAT8),
    *((a, b, dtypes.int32) for a in _BYTES for b in _BYTES),
    (dtypes.uint8, dtypes.uint8, dtypes.uint32),
)


class RegisterBudget(NamedTuple):
    """What a planner must know of a GPU whose compiler is quick to spill."""

    # How many of a thread's registers go on addresses and the like.
    spare: int
    # How many one workgroup's threads have between them.
    file: int
    # If every so many lanes hold a whole copy of a matrix unit's factors, how many; otherwise 0.
    factor_lanes: int = 0
    # Whether the compiler moves all of a stage's loads ahead of its arithmetic.
    hoists_loads: bool = False


class Rates(NamedTuple):
    """What a planner must know of a GPU's speed, for each processor and clock. The defaults are a middling card's."""

    # Bytes from DRAM.
    memory: float = 12
    # Multiply-adds of 16-bit floats into f32, by a subgroup's matrix instructions.
    matrix: int = 1024
    # The size of the cache that the processors share.
    cache_bytes: int = 32 << 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Target:
    """An architecture's limits and instructions. Kernels are traced for one, and may ask it anything."""

    name: str
    language: Language
    subgroup_size: int
    max_workgroup_size: int
    max_shared_bytes: int
    # Larger grids are launched in pieces.
    max_grid: tuple[int, int, int] = (65535, 65535, 65535)
    max_buffer_bytes: int = 1 << 48
    # The widest single memory access.
    vector_bytes: int = 16
    # 32-bit registers that one thread may use.
    registers: int = 128
    # None where the compiler makes do with the registers that it has.
    _budget: RegisterBudget | None = None
    # Multiprocessors or cores.
    processors: int = 1
    # The largest cache that a processor has to itself; 0 if unknown.
    cache_bytes: int = 0
    _rates: Rates = Rates()  # noqa: RUF009
    features: frozenset[Feature] = frozenset()
    # Narrow floats that convert to and from f32 by an instruction; the language spells out the others.
    conversions: frozenset[DType] = frozenset()
    # Narrow floats that add, subtract and multiply without widening.
    narrow_arithmetic: frozenset[DType] = frozenset()
    # Further ones that have only a fused multiply-add, which can stand in for those.
    _narrow_fma: frozenset[DType] = frozenset()
    # Pairs of types for which one instruction gives a `packed_dot` in each lane of a register. Best first.
    packed_dots: tuple[tuple[DType, DType], ...] = ()
    # Pairs of types, in this order, for which one instruction multiplies two rows of 8 bytes by two columns.
    _square_dots: tuple[tuple[DType, DType], ...] = ()
    # The size of the registers in which x86's `pmaddubsw` sums pairs of bytes into i16, if nothing better does.
    _halved_dot_bytes: int = 0
    # Best first.
    hardware_mma: tuple[MmaConfig, ...] = field(default=(), hash=False)
    # Those of them whose layouts a driver has shown. They are kept apart, since they do not equal a user's own.
    _probed_mma: tuple[MmaConfig, ...] = field(default=(), hash=False)
    # What an opaque fragment's address and pitch must be a multiple of, unless its rows are shorter.
    fragment_alignment: int = 16
    # The type of element offsets. Arrays too large for 32 bits use 64 anyway.
    index_dtype: DType = dtypes.int32
    # Whether a workgroup's threads take turns on one core, so that a workgroup of one is fastest.
    serial: bool = False
    # Whether the "GPU" is a driver that runs on the CPU.
    software: bool = False
    # Switches that only this language's writer reads, such as instruction set extensions.
    extensions: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        size = self.subgroup_size
        if not 1 <= size <= min(128, self.max_workgroup_size) or size & size - 1:
            raise InvalidConfigError(
                f"subgroup_size must be a power of two up to 128 that fits in a workgroup, not {size}"
            )

    def __repr__(self) -> str:
        return f"<coopmat target {self.name}>"

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def holds(self, dtype: DType) -> bool:
        """Whether kernels can use values of this type."""
        return dtype.bits < 64 or self.has(Feature.FLOAT64 if dtype.is_float else Feature.INT64)

    def _widens(self, dtype: DType) -> bool:
        """Whether an instruction converts this narrow float to f32."""
        return dtype in self.conversions or (dtype is dtypes.float16 and self.has(Feature.FLOAT16_WIDENING))

    @property
    def _estimates(self) -> frozenset[str]:
        """The IR's `fast_` operators that it has."""
        return ESTIMATES.get(self.language, frozenset())

    @property
    def _lacking(self) -> frozenset[str]:
        """The IR's operators that it does not have for f32."""
        return LACKING.get(self.language, frozenset())

    @property
    def _flushes_subnormals(self) -> bool:
        """Whether its f32 arithmetic may."""
        return self.language in ("spirv", "wgsl", "metal")

    @property
    def _atomic_adds(self) -> frozenset[DType]:
        """The 16-bit floats that one instruction adds atomically."""
        if self.language != "cuda":
            return frozenset()
        # bf16 gained its atomic add together with its plain one, in Hopper.
        return self.narrow_arithmetic | {dtypes.float16}

    @property
    def _native_narrow(self) -> frozenset[DType]:
        return self.narrow_arithmetic | self._narrow_fma

    @property
    def _dots_bytes(self) -> bool:
        """Whether a scalar `packed_dot` is as quick as a shift."""
        return self.language == "cuda"

    @property
    def _fuses_masks(self) -> bool:
        """Whether its compiler makes one instruction of `word & constant ^ constant`."""
        return self.language == "cuda"

    @property
    def _orders_atomics(self) -> bool:
        """Whether atomics may acquire and release. WGSL has no way to say so."""
        return self.language != "wgsl"

    @cached_property
    def mma(self) -> tuple[MmaConfig, ...]:
        """Every matrix configuration, best first: the hardware's, then those built from plain arithmetic."""
        sizes = (16, 8) if self.subgroup_size >= 16 else (8, 16)
        return self.hardware_mma + tuple(
            MmaConfig("cmma", *(size,) * 3, *types, emulated=True, _layouts=layouts)
            for size in sizes
            for layouts in [emulated_layouts(size, self.subgroup_size)]
            for types in _EMULATED_TYPES
            if self.holds(types[2])
        )

    @cached_property
    def _mma_set(self) -> frozenset[MmaConfig]:
        return frozenset([*self.mma, *self._probed_mma])

    @cached_property
    def _tile_mma(self) -> tuple[MmaConfig, ...]:
        """The hardware's, with their probed layouts."""
        probed = {dataclasses.replace(each, _probed=None): each for each in self._probed_mma}
        return tuple(probed.get(each, each) for each in self.hardware_mma)

    @cached_property
    def _mma_by_types(self) -> dict[tuple[Kind | None, DType, DType, DType], list[MmaConfig]]:
        """By kind, the factors' types and the sum's."""
        found: dict[tuple[Kind | None, DType, DType, DType], list[MmaConfig]] = {}
        for each in self.mma:
            found.setdefault((each.kind, each.a_dtype, each.b_dtype, each.acc_dtype), []).append(each)
        return found

    def find_mma(
        self,
        a: object,
        b: object = None,
        *,
        acc: object = None,
        shape: tuple[int, int, int] | None = None,
        kind: Kind = "cmma",
        saturating: bool = False,
        scale: object = None,
    ) -> MmaConfig:
        """The best configuration for these types. `b` is `a` by default, and `acc` the widest that keeps signs."""
        a_dtype, b_dtype = as_format(a), as_format(a if b is None else b)
        wanted = (kind, a_dtype, b_dtype, saturating, None if scale is None else as_format(scale))
        similar = [
            config
            for config in self.mma
            if (config.kind, config.a_dtype, config.b_dtype, config.saturating, config.scale_dtype) == wanted
            and not (acc is None and config._loses_sign)
        ]
        widest = max((config.acc_dtype.bits for config in similar), default=0)
        for config in similar:
            sums = config.acc_dtype.bits == widest if acc is None else config.acc_dtype is as_dtype(acc)
            if sums and (shape is None or config.shape == tuple(shape)):
                if config.emulated and self.hardware_mma:
                    self._warn_of_emulation(config, shape)
                return config
        request = f"{a_dtype} × {b_dtype}" + (f" -> {as_dtype(acc)}" if acc else "")
        request += f" at {'×'.join(map(str, shape))}" if shape else ""
        offer = "; ".join(map(str, similar[:6])) or "see `target.mma` or `coopmat devices`"
        raise UnavailableError(f"{self.name} has no {kind} configuration for {request} (it has: {offer})")

    def _warn_of_emulation(self, config: MmaConfig, shape: object) -> None:
        """At the caller of `find_mma`, unless that is coopmat itself."""
        if not sys._getframe(2).f_globals.get("__name__", "").startswith("coopmat."):
            wanted = f"{config.a_dtype} × {config.b_dtype} -> {config.acc_dtype}{' of that shape' if shape else ''}"
            warnings.warn(
                f"{self.name}'s matrix unit has no {wanted}, so plain arithmetic stands in for it, many times slower; "
                "`target.hardware_mma` lists what it has",
                stacklevel=3,
            )

    def replace(self, **changes: Any) -> Target:
        """A target of your own. A new subgroup size drops the instructions that are tied to the old one."""
        if unknown := changes.keys() - {each.name for each in dataclasses.fields(self)}:
            raise InvalidConfigError(f"a target has no field named {', '.join(sorted(unknown))}")
        if changes.get("subgroup_size", self.subgroup_size) != self.subgroup_size:
            tied = {Feature.LDMATRIX, Feature.STMATRIX, Feature.WGMMA, Feature.TCGEN05, Feature.REGISTER_REALLOCATION}
            changes = {"hardware_mma": (), "features": self.features - tied, **changes}
        return dataclasses.replace(self, **changes)
