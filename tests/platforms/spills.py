"""Builds the library's "auto" plans with AMD's or Intel's compiler, and fails if one spills or skips the matrix unit.

`spills.py vulkan` asks the Vulkan driver, which may be one that runs nothing; `spills.py gfx942` asks clang.
A second argument picks the cases whose names hold it. `make spills` runs this for each GPU.
"""

import functools
import itertools
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import coopmat as cm
from coopmat import codegen
from coopmat.runtime.host import HostDevice
from coopmat.runtime.origin import Interface
from coopmat.runtime.program import Program

sys.path.insert(0, str(Path(__file__).parents[1]))
from export import hosted
from support import require_program

MOST_SPILLS = 16
MATRIX_OPCODES = re.compile(r"\b(v_wmma|v_mfma|dpas)")
# With this many rows or more, a product that has no matrix instruction is a fault.
MANY_ROWS = 16


class Built(NamedTuple):
    name: str
    spills: int
    uses_matrices: bool


class Idle(Program):
    def dispatch(self, *launch):
        pass


class Clang(HostDevice):
    """A device that compiles for an AMD GPU, and runs nothing."""

    def __init__(self, name):
        self.name, self.description, self.target = f"clang:{name}", f"{name} through clang", cm.target(name)

    def _load(self, origin):
        path = hosted.code_object(codegen.generate(origin.kernel).source, self.target.name)
        notes = hosted.run(require_program("llvm-readelf-19"), "--notes", path)
        listing = hosted.run(require_program("llvm-objdump-19"), "-d", path)
        count, scratch = (
            int(re.search(rf"\.{key}: +(\d+)", notes)[1]) for key in ("vgpr_spill_count", "private_segment_fixed_size")
        )
        # CDNA "spills" into its second register file, which costs a move and no memory.
        spills = min(count, scratch // 4)
        program = Idle(Interface.of(origin.kernel))
        program.built = Built(origin.kernel.name, spills, bool(MATRIX_OPCODES.search(listing)))
        return program


def as_vulkan_compiler(device):
    def load(origin, load=device._load):
        program = load(origin)
        told, idle = program.statistics(), Idle(program.interface)
        idle.built = Built(program.interface.name, told.spills // 4, bool(MATRIX_OPCODES.search(told.assembly)))
        return idle

    device._load, device._upload = load, lambda *_: None
    return device


def product(device, dtype, m, n, k, layout="NT", scheme=None, **options):
    a = cm.empty((m, k), dtype, device=device) if layout[0] == "N" else cm.empty((k, m), dtype, device=device).mT
    if scheme:
        b = cm.asarray(weights(n, k, scheme), device=device)
        b = (cm.prepare(b) if layout[1] == "P" else b).mT
    else:
        b = cm.empty((k, n), dtype, device=device) if layout[1] == "N" else cm.empty((n, k), dtype, device=device).mT
    cm.matmul(a, b, **options)


@functools.cache
def weights(n, k, scheme):
    return cm.quantize(np.ones((n, k), np.float32), scheme, device="cpu")


def attention(device, dtype, queries, keys, width, **options):
    q = cm.empty((2, 16, queries, width), dtype, device=device)
    k, v = (cm.empty((2, 4, keys, width), dtype, device=device) for _ in "kv")
    cm.attention(q, k, v, **options)


def cases():
    """Each has a function, its arguments and its keywords. The first two arguments are a type and a count of rows."""
    for dtype in ("f16", "bf16", "i8", "f32"):
        yield from ((product, (dtype, 4096, 4096, 4096, layout), {}) for layout in ("NT", "NN", "TN"))
        yield product, (dtype, 4097, 4095, 4093, "NN"), {}
        yield product, (dtype, 1, 4096, 4096), {}
    for shape in [(4097, 4095, 4093), (1024, 1024, 1024), (1000, 3001, 777), (128, 4096, 4096), (16, 4096, 4096)]:
        yield product, ("f16", *shape), {}
    yield from ((product, ("f16", rows, 4096, 4096, layout), {}) for rows in (4, 8) for layout in ("NT", "NN"))
    for dtype, rows in itertools.product(("i8", "f32"), (3, 8, 64)):
        yield from ((product, (dtype, rows, 4096, 4096, layout), {}) for layout in ("NT", "NN"))
    yield product, ("f16", 4096, 4096, 4096), {"epilogue": cm.gelu, "out_dtype": "f32"}
    for scheme in ("q4_0", "q8_0", "q4s,block=128,scale=f16", "mxfp4"):
        yield from ((product, ("f16", rows, 4096, 4096, "NT", scheme), {}) for rows in (1, 2, 4, 8, 16, 128, 2048))
    yield from ((product, ("f16", rows, 4096, 4096, "NP", "q4_0"), {}) for rows in (1, 8, 2048))
    yield from (
        (product, (dtype, rows, 4096, 4096, "NT", "q4_0"), {}) for dtype in ("bf16", "f32") for rows in (1, 2048)
    )
    yield from ((product, ("f16", rows, 3001, 1056, "NT", "q4_0"), {}) for rows in (1, 777))
    for width in (64, 128):
        yield attention, ("f16", 2048, 2048, width), {"causal": True}
        yield attention, ("bf16", 1000, 1001, width), {}
        yield attention, ("f16", 1, 4096, width), {}


def main(name, chosen=""):
    device = as_vulkan_compiler(cm.device(name)) if name == "vulkan" else Clang(name)
    launched, faults = [], 0
    Idle.dispatch = lambda program, *launch: launched.append(program.built)
    print(device.description, flush=True)
    for function, arguments, options in cases():
        title = " ".join([function.__name__, *map(str, arguments), *options])
        if chosen not in title:
            continue
        launched.clear()
        function(device, *arguments, **options)
        dtype, rows, spills = cm.dtypes.as_dtype(arguments[0]), arguments[1], max(each.spills for each in launched)
        is_offered = any(each.a_dtype is dtype for each in device.target.hardware_mma)
        notes = [f"spills in {each.name}" for each in launched if each.spills > MOST_SPILLS]
        if is_offered and rows >= MANY_ROWS and not any(each.uses_matrices for each in launched):
            notes.append("no matrix instruction")
        faults += bool(notes)
        print(f"  {spills:5}  {title:60}  {'; '.join(notes)}".rstrip(), flush=True)
    return f"{faults} plans for {device.description} are at fault" if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
