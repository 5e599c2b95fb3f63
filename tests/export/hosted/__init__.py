"""Runs generated Metal and HIP on the host, against stand-ins for their libraries. It checks the text's numbers.

    COOPMAT_TEST_DEVICES=hosted:apple7,hosted:gfx942 pytest -p export.hosted tests/conformance

runs any tests that take the `device` fixture this way.
"""

import atexit
import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import support

import coopmat as cm
from coopmat import codegen
from coopmat.runtime.host import HostDevice
from coopmat.runtime.origin import Interface
from coopmat.runtime.program import Program

HEADERS = Path(__file__).parent
_PREFIX = "hosted:"
_SANITIZERS = "alignment,signed-integer-overflow,shift-exponent,float-cast-overflow,builtin"
# Metal's attributes for a thread's position, and their values.
_POSITIONS = {
    "threadgroup_position_in_grid": "uint3{(uint)host_workgroup[0], (uint)host_workgroup[1], (uint)host_workgroup[2]}",
    "simdgroup_index_in_threadgroup": "host_thread / 32",
    "thread_index_in_simdgroup": "host_thread % 32",
}
_lock = threading.Lock()


def clang():
    return support.require_program("clang-19")


def run(*command, source=None):
    done = subprocess.run(list(map(str, command)), input=source, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def _folder():
    folder = tempfile.mkdtemp(prefix="coopmat-hosted-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(source, *options):
    path = _folder() / f"{hashlib.sha256(repr((source, options)).encode()).hexdigest()}.so"
    common = ("-xc++", "-std=c++17", "-shared", "-fPIC", "-fno-exceptions", "-fuse-ld=lld", "-w", f"-I{HEADERS}")
    run(clang(), *common, "-", *options, "-o", path, source=source)
    return path


def code_object(source, architecture, *options):
    """The path of HIP source built for a real GPU."""
    path = _folder() / f"{hashlib.sha256(repr((source, architecture, options)).encode()).hexdigest()}.hsaco"
    bare = ("-xhip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc", "-O3", "-Werror")
    if not path.exists():
        run(clang(), *bare, f"--offload-arch={architecture}", *options, "-", "-o", path, source=source)
    return path


@functools.cache
def _threads():
    path = _build((HEADERS / "threads.cpp").read_text(), "-O1")
    library = ctypes.CDLL(str(path))
    library.host_launch.restype = ctypes.c_char_p
    return path, library


def _metal_arguments(parameters):
    for parameter in parameters:
        kind, attribute = re.fullmatch(r"(.*) \w+ \[\[(.*)\]\]", parameter).groups()
        if slot := re.fullmatch(r"buffer\((\d+)\)", attribute):
            place = f"buffers[{slot[1]}]"
            yield f"*({kind[:-1]}*){place}" if kind.endswith("&") else f"({kind}){place}"
        else:
            yield _POSITIONS[attribute]


def _hip_arguments(parameters):
    offset = 0
    for number, parameter in enumerate(parameters):
        kind = parameter.rpartition(" ")[0]
        if kind.endswith("*"):
            yield f"({kind})buffers[{number}]"
        else:
            yield f"*({kind}*)(scalars + {offset})"
            offset += 8 if "long" in kind or kind == "double" else 4


def _as_plain_metal(source):
    """Refuses what Metal would and C++ would not, and makes threadgroup arrays shared."""
    assert "long long" not in source
    for pointer in re.findall(r"\(([\w ]+)\*\)", source):
        assert {"device", "threadgroup", "thread"} & set(pointer.split()), f"`{pointer}*` has no address space"
    assert not re.search(r"threadgroup atomic_float", source)
    return re.sub(r"^(  alignas\(\d+\)) threadgroup ", r"\1 static ", source, flags=re.MULTILINE)


@functools.lru_cache(maxsize=256)
def load(source, entry_point, language, subgroup_size, optimization="-O0"):
    """A function of the buffers' addresses, the packed scalars, the grid and the workgroup's size."""
    listed = re.search(rf"void {entry_point}\((.*?)\)\n{{", source, re.DOTALL)[1]
    parameters = [each.strip() for each in listed.split(",") if each.strip()]
    if language == "metal":
        source, arguments = _as_plain_metal(source), _metal_arguments(parameters)
    else:
        source, arguments = f'#define LANES {subgroup_size}\n#include "amdgcn.h"\n{source}', _hip_arguments(parameters)
    source += f'extern "C" void body(void** buffers, char* scalars) {{ {entry_point}({", ".join(arguments)}); }}\n'
    path, threads = _threads()
    # The sanitizer's calls would keep the optimizer from reordering anything.
    checks = (f"-fsanitize={_SANITIZERS}", "-fsanitize-minimal-runtime") if optimization == "-O0" else ()
    libraries = ("-nostdlib", "-xnone", path, "-lm", "-lc", "-lgcc", "-Wl,-z,defs")
    body = ctypes.CDLL(str(_build(source, optimization, "-fvisibility-inlines-hidden", *checks, *libraries))).body

    def launch(addresses, scalars, grid, workgroup_size):
        block = ctypes.create_string_buffer(scalars, len(scalars) + 16)
        buffers = (ctypes.c_void_p * (len(addresses) + 1))(*addresses, ctypes.addressof(block))
        with _lock:
            fault = threads.host_launch(body, buffers, block, (ctypes.c_int * 3)(*grid), workgroup_size, subgroup_size)
        assert fault is None, fault.decode()

    return launch


class _Program(Program):
    def __init__(self, code, optimization):
        super().__init__(Interface.of(code.kernel))
        self.kernel, target = code.kernel, code.kernel.target
        if target.language == "hip":
            code_object(code.source, target.name)
        self._launch = load(code.source, code.entry_point, target.language, target.subgroup_size, optimization)

    def dispatch(self, arguments, scalars, grid, stream):
        kernel = self.kernel
        addresses = [arguments[buffer.argument].memory.address for buffer in kernel.buffers("global")]
        types = [parameter.type.dtype.numpy for parameter in kernel.parameters]
        block = b"".join(np.array(scalar, type).tobytes() for scalar, type in zip(scalars, types, strict=True))
        self._launch(addresses, block, grid, kernel.geometry.threads)


class _Device(HostDevice):
    def __init__(self, target, optimization):
        self.name, self.description, self.target = _PREFIX + target.name, "generated text on the host", target
        self._optimization = optimization

    def _load(self, origin):
        return _Program(codegen.generate(origin.kernel), self._optimization)


@functools.cache
def device(name, optimization="-O0"):
    clang()
    return _Device(cm.target(name), optimization)


def pytest_load_initial_conftests():
    """As a plugin, it adds devices named "hosted:TARGET"."""
    ordinary = support.open_device
    support.open_device = lambda name: device(name[len(_PREFIX) :]) if name.startswith(_PREFIX) else ordinary(name)
