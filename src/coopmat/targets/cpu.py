"""CPUs: a subgroup of one, and wide vectors."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from coopmat.dtypes import float16, int64
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.targets.target import Feature, Target


class InstructionSet(NamedTuple):
    machine: str
    # The processor that LLVM schedules for, and its names for what the code may use beyond the machine's base.
    model: str
    extensions: frozenset[str]
    vector_bytes: int
    vector_registers: int
    # A core's own cache on a typical processor, for when the system does not tell.
    cache_bytes: int
    converts_float16: bool = True

    @property
    def marks(self) -> frozenset[str]:
        """What `Target.extensions` holds, from which the writer finds its way back here."""
        return self.extensions | {self.machine}


_AVX2 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Best first, for each machine.
INSTRUCTION_SETS = {
    "avx512": InstructionSet("x86_64", "x86-64-v4", _AVX512, 64, 32, 1 << 20),
    "avx2": InstructionSet("x86_64", "x86-64-v3", _AVX2, 32, 16, 512 << 10),
    "sse2": InstructionSet("x86_64", "x86-64", frozenset(), 16, 16, 256 << 10, converts_float16=False),
    "neon": InstructionSet("aarch64", "generic", frozenset(), 16, 32, 1 << 20),
}
ARCHITECTURES = ("cpu", *INSTRUCTION_SETS)

MAX_THREADS = 1024
_SECOND_LEVEL_CACHE = Path("/sys/devices/system/cpu/cpu0/cache/index2")


def instruction_set(target: Target) -> InstructionSet:
    for each in INSTRUCTION_SETS.values():
        if each.marks == target.extensions:
            return each
    raise InvalidConfigError(f"the extensions of {target.name} are not those of {', '.join(INSTRUCTION_SETS)}")


def host_machine() -> str:
    import llvmlite.binding as llvm  # slow to import, and a program that uses a GPU never needs it

    machine: str = llvm.get_process_triple().partition("-")[0]
    return "aarch64" if machine == "arm64" else machine


def runnable() -> list[str]:
    """The instruction sets that this processor has, best first."""
    import llvmlite.binding as llvm

    present = {host_machine()}
    if "x86_64" in present:
        present |= {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    return [name for name, each in INSTRUCTION_SETS.items() if each.marks <= present]


def _host_instruction_set() -> str:
    names = runnable()
    if not names:
        raise UnavailableError(f"the CPU back end needs an x86-64 or AArch64 processor, not {host_machine()}")
    name = os.environ.get("COOPMAT_CPU", "").strip().lower() or names[0]
    if name not in names:
        raise InvalidConfigError(f"COOPMAT_CPU is {name!r}, but this processor runs only {', '.join(names)}")
    return name


def _host_threads() -> int:
    text = os.environ.get("COOPMAT_THREADS", "").strip()
    if not text:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(allowed or 1, MAX_THREADS)
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS):
        raise InvalidConfigError(f"COOPMAT_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def _host_cache_bytes() -> int:
    """One thread's share of the second-level cache, as Linux reports it; otherwise 0."""
    try:
        kibibytes = int((_SECOND_LEVEL_CACHE / "size").read_text().strip().removesuffix("K"))
        sharers = int((_SECOND_LEVEL_CACHE / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
    except (OSError, ValueError):
        return 0
    return (kibibytes << 10) // max(sharers, 1)


def describe(name: str) -> Target:
    """The name "cpu" stands for this machine."""
    instructions = INSTRUCTION_SETS[_host_instruction_set() if name == "cpu" else name]
    return Target(
        name=name,
        language="llvm",
        subgroup_size=1,
        max_workgroup_size=1024,
        max_shared_bytes=4 << 20,
        max_grid=(2**31 - 1,) * 3,
        vector_bytes=instructions.vector_bytes,
        registers=instructions.vector_registers * instructions.vector_bytes // 4,
        processors=_host_threads() if name == "cpu" else 1,
        cache_bytes=(name == "cpu" and _host_cache_bytes()) or instructions.cache_bytes,
        index_dtype=int64,
        serial=True,
        features=frozenset(
            {
                Feature.FLOAT64,
                Feature.FLOAT64_MATH,
                Feature.INT64,
                Feature.PREFETCH,
                Feature.PRINT,
                Feature.UNALIGNED_VECTORS,
                Feature.WIDE_ATOMICS,
            }
        ),
        conversions=frozenset({float16} if instructions.converts_float16 else ()),
        extensions=instructions.marks,
    )
