"""AMX: on a processor that has it, in the simulator, and with each instruction handed to NumPy."""

import ctypes
import functools
import re
import struct

import numpy as np
import pytest
from conformance.harness import random
from cpu import test_matmul as products

import coopmat as cm
from coopmat.codegen.llvm import toolchain
from coopmat.codegen.llvm.module import Module
from coopmat.runtime.cpu import CpuDevice, device
from coopmat.targets.cpu import INSTRUCTION_SETS, runnable

PAIRS = [("i8", "i8"), ("i8", "u8"), ("u8", "i8"), ("u8", "u8"), ("bf16", "bf16")]
BYTE, POINTER, STRIDE = ctypes.c_uint8, ctypes.c_void_p, ctypes.c_int64


def memory(address, pitch, rows=16):
    span = np.ctypeslib.as_array((BYTE * ((rows - 1) * pitch + 64)).from_address(address))
    return np.lib.stride_tricks.as_strided(span, (rows, 64), (pitch, 1))


class Unit:
    """The instructions, from Intel's manual. Unless configured, it has no registers and gives wrong results."""

    def __init__(self):
        self.tiles = None
        signatures = {
            "ldtilecfg": (self.configure, POINTER),
            "tilerelease": (lambda: setattr(self, "tiles", None),),
            "tilezero": (lambda tile: self.tiles[tile].fill(0), BYTE),
            "tileloadd64": (self.load, BYTE, POINTER, STRIDE),
            "tileloaddt164": (self.load, BYTE, POINTER, STRIDE),
            "tilestored64": (lambda tile, *place: np.copyto(memory(*place), self.tiles[tile]), BYTE, POINTER, STRIDE),
        }
        for name, pair in zip(("ssd", "sud", "usd", "uud", "f16ps"), PAIRS, strict=True):
            signatures["tdpb" + name] = functools.partial(self.multiply, pair), BYTE, BYTE, BYTE
        self.functions = {name: ctypes.CFUNCTYPE(None, *types)(call) for name, (call, *types) in signatures.items()}

    def configure(self, address):
        wanted = b"\1" + bytes(15) + struct.pack("<H", 64) * 8 + bytes(16) + b"\x10" * 8 + bytes(8)
        self.tiles = np.full((8, 16, 64), 0xAA, np.uint8) if ctypes.string_at(address, 64) == wanted else None

    def load(self, tile, *place):
        self.tiles[tile] = memory(*place)

    def multiply(self, pair, total, left, right):
        a, b = (
            self.tiles[tile].view(cm.dtypes.as_dtype(name).numpy)
            for tile, name in zip((left, right), pair, strict=True)
        )
        sums = self.tiles[total].view(np.float32 if pair[0] == "bf16" else np.int32)
        a, b = (np.where(np.abs(each.astype("f4")) < 2.0**-126, 0, each.astype(sums.dtype)) for each in (a, b))
        sums += np.einsum("mke,kne->mn", a.reshape(16, 16, -1), b.reshape(16, 16, -1))


@pytest.fixture
def amx():
    """The real thing if there is one."""
    if "amx" in runnable():
        yield CpuDevice(cm.target("amx").replace(processors=3))
        return
    unit, source = Unit(), Module.source
    addresses = {f"fake.{name}": ctypes.cast(each, POINTER).value for name, each in unit.functions.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Module, "source", lambda self: re.sub(r"llvm\.x86\.(?=ldtile|tile|tdp)", "fake.", source(self)))
        patch.setattr(device, "Library", functools.partial(toolchain.Library, imports=addresses))
        yield products.like("amx", 1, features=cm.target("amx").features)


@cm.kernel
def multiply(
    a: cm.View, b: cm.View, out: cm.View, rows: cm.Const[int], columns: cm.Const[int], factors: cm.Const[tuple]
):
    left, right, result = cm.shared((34, 80), "u32"), cm.shared((64, 48), "u32"), cm.shared((32, 33), out.dtype)
    depth = a.shape[1] // 16 * 16
    for k in range(depth):
        for row in range(rows):
            left[2 + row, 1 + k] = a[row, k]
        for column in range(columns):
            right[k, 3 + column] = b[column, k]
    windows = left.window((2, 1), (rows, depth)), right.window((0, 3), (depth, columns))
    cm.tile_product(result.window((0, 1), (rows, columns)), *windows, factors=factors)
    for row in range(rows):
        for column in range(columns):
            out[row, column] = result[row, 1 + column]


@pytest.mark.parametrize("simulated", [False, True], ids=["cpu", "simulator"])
@pytest.mark.parametrize(
    ("pair", "shape"), [*zip(PAIRS, [(16, 16), (16, 32), (32, 16), (32, 32), (32, 32)], strict=True)]
)
def test_a_tile_product_is_numpys(amx, simulated, pair, shape):
    types = [cm.dtypes.as_dtype(name) for name in pair]
    for words in (48, 0):
        a, b = (random(each, (side, 48 * 4 // each.itemsize), side) for each, side in zip(types, shape, strict=True))
        a, b = (np.rint(each * 4) if pair[0] == "bf16" else each for each in (a, b[::-1].copy()))
        out = np.full(shape, 77, "f4" if pair[0] == "bf16" else "i4")
        left, right = (each.view("u4")[:, :words] for each in (a, b))
        multiply.launch(left, right, out, *shape, pair, grid=1, device="sim:amx" if simulated else amx)
        np.testing.assert_array_equal(out, products.exact(a, b.T) * bool(words))


def test_the_instructions_reach_the_machine_code():
    words, out = cm.Spec((32, 64), "u32"), cm.Spec((32, 32), "i32")
    source = multiply.compile(words, words, out, 32, 32, ("u8", "i8"), target="amx").source
    found = re.findall(r"^\s*(ldtile\w+|tile\w+|tdp\w+)", toolchain.assembly(source, INSTRUCTION_SETS["amx"]), re.M)
    assert set(found) == {"ldtilecfg", "tilezero", "tileloadd", "tileloaddt1", "tdpbusd", "tilestored", "tilerelease"}


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"target": "avx512_bf16"}, "does not have AMX"),
        ({"factors": ("i16", "i16")}, "not i16"),
        ({"factors": ("bf16", "bf16")}, "gives f32|gives float32"),
        ({"rows": 24}, "each side is 16 or 32"),
    ],
)
def test_what_it_cannot_do_is_refused(change, says):
    words, options = cm.Spec((32, 64), "u32"), {"rows": 32, "factors": ("i8", "i8"), "target": "amx"} | change
    with pytest.raises(cm.CoopmatError, match=says):
        multiply.compile(words, words, cm.Spec((32, 32), "i32"), columns=32, **options)


@pytest.mark.parametrize(("types", "orders"), [("i8 i8", "CC"), ("u8 i8", "FF")])
def test_matmul_of_bytes(amx, types, orders):
    products.check_integers(amx, types.split(), orders)


def test_matmul_of_bf16_even_with_subnormals(amx):
    products.check(amx, products.PACKED, products.SHAPES, ("bf16", "bf16", "f32"))
    a, b = products.framed((40, 1100), "bf16"), products.framed((1100, 35), "bf16", seed=1)
    assert "AMX" in str(cm.plan(a, b, device=amx))
    a[37], b[600] = 0, 2.0**20
    a[37, 600] = 2.0**-130
    out = cm.matmul(a, b, out=products.framed((40, 35), "f32"), strategy=products.PACKED, device=amx)
    np.testing.assert_array_equal(out, products.exact(a, b))


def test_the_simulator_finds_nothing_unwritten_in_a_ragged_product():
    products.check(cm.device("sim:amx"), products.PACKED, [(5, 33, 7)], ("i8", "u8", "i32"))
