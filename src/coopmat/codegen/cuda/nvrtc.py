"""Compiles CUDA source to machine code."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

from coopmat import cache as caches
from coopmat.errors import CompileError, UnavailableError

INSTALL_HINT = 'install the CUDA extra with `pip install ".[cuda]"` in a clone of coopmat'
_SEARCH_PATHS = "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"


@cache
def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc, str(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC is not available ({error}); {INSTALL_HINT}") from error


def compile_source(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers, spills and serialized wgmma."""
    nvrtc, _ = _library()
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v", b"--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC could not compile the kernel for {architecture}:\n{report}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def identity() -> str:
    """Changes with the compiler. Its path is remembered, since finding and loading it is a fifth of a warm start."""
    key = "nvrtc", sys.prefix, *(os.environ.get(name, "") for name in _SEARCH_PATHS)
    path = caches.read(*key)
    if not path or not os.path.exists(path):
        _, version = _library()
        from cuda.pathfinder import load_nvidia_dynamic_lib

        if not (path := os.fsencode(load_nvidia_dynamic_lib("nvrtc").abs_path or "")):
            return version
        caches.write(path, *key)
    status = os.stat(path)
    return repr((path, status.st_size, status.st_mtime_ns))


def cubin(source: str, architecture: str) -> bytes:
    _, version = _library()
    return caches.remembered(lambda: compile_source(source, architecture)[0], "cubin", version, architecture, source)
