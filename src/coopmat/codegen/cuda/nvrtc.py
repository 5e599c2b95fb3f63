"""Compiles CUDA source to machine code."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any, Literal

from coopmat import cache as caches
from coopmat.errors import CompileError, UnavailableError
from coopmat.targets import nvidia

INSTALL_HINT = 'in a clone of coopmat, run `pip install ".[cuda]"`, or `".[cuda12]"` with a driver older than 580'
_SEARCH_PATHS = "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"
_FIRST_WITH_CACHE = 12, 9


def _load_cuda_12() -> None:
    """The bindings take whichever compiler is loaded, or else the newest, whose code a driver for 12 cannot run."""
    from importlib import metadata

    for distribution in metadata.distributions(name="nvidia-cuda-nvrtc-cu12"):
        for file in distribution.files or ():
            if file.name in ("libnvrtc.so.12", "nvrtc64_120_0.dll"):
                path = Path(file.locate())
                if sys.platform == "win32":  # where it would not find its own second library
                    os.environ["PATH"] += f"{os.pathsep}{path.parent}"
                ctypes.CDLL(str(path))
                return


@cache
def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        if _bindings_version().startswith("12."):
            _load_cuda_12()
        return nvrtc, ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC is not available ({error}); {INSTALL_HINT}") from error


def version() -> str:
    return _library()[1]


def major_version() -> int:
    return int(caches.remembered(lambda: version().partition(".")[0].encode(), "major version", identity()))


def architectures() -> list[int]:
    """The compute capabilities that it compiles for, such as 90."""
    listed = caches.remembered(lambda: bytes(_library()[0].nvrtcGetSupportedArchs()[1]), "architectures", identity())
    return list(listed)


def compile_source(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers, spills and serialized wgmma."""
    return _compile(source, architecture, "CUBIN")


def ptx(source: str, architecture: str) -> str:
    return _compile(source, architecture, "PTX")[0].rstrip(b"\0").decode()


def _compile(source: str, architecture: str, output: Literal["CUBIN", "PTX"]) -> tuple[bytes, str]:
    nvrtc, _ = _library()
    if nvidia.version(architecture) not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise UnavailableError(f"NVRTC {version()} does not know {architecture}; {INSTALL_HINT}")
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= _FIRST_WITH_CACHE:
        options.append(b"--no-cache")  # a hit in its own cache would give no report
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC could not compile the kernel for {architecture}:\n{report}")
        binary = bytearray(getattr(nvrtc, f"nvrtcGet{output}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{output}")(program, binary)
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _bindings_version() -> str:
    """It decides which compiler is loaded, if two are installed."""
    try:
        from cuda.bindings import __version__
    except ImportError:
        return ""
    return str(__version__)


def identity() -> str:
    """Changes with the compiler. Its path is remembered, since finding and loading it is a fifth of a warm start."""
    key = "nvrtc", sys.prefix, _bindings_version(), *(os.environ.get(name, "") for name in _SEARCH_PATHS)
    path = caches.read(*key)
    if not path or not os.path.exists(path):
        loaded = version()
        from cuda.pathfinder import load_nvidia_dynamic_lib

        if not (path := os.fsencode(load_nvidia_dynamic_lib("nvrtc").abs_path or "")):
            return loaded
        caches.write(path, *key)
    status = os.stat(path)
    return repr((path, status.st_size, status.st_mtime_ns))


def cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """What `compile_source` gives, from the disk if it is there."""

    def build() -> bytes:
        binary, report = compile_source(source, architecture)
        return report.encode() + b"\0" + binary

    report, _, binary = caches.remembered(build, "report and cubin", version(), architecture, source).partition(b"\0")
    return binary, report.decode()
