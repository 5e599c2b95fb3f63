"""Compiles LLVM's IR to machine code, and loads that into this process."""

from __future__ import annotations

import os
import re
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from coopmat import cache as caches
from coopmat.errors import CompileError, DeviceError, UnavailableError
from coopmat.targets.cpu import InstructionSet, host_machine
from coopmat.worker import llvm_worker

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Level 3 takes a third longer and gives no faster kernels.
_SPEED_LEVEL = 2
_TUNING = ("loop_vectorization", "loop_interleaving", "loop_unrolling")
_VECTOR_SHIFT = re.compile(r"= (?:shl|lshr|ashr) (?:\w+ )*<\d+ x i(\d+)> (?:<[^>]*>|[^,]+), (<[^>]*>|[^,\n]+)")
_LANE_MOVE = re.compile(r"(%\S+) = (?:insertelement|shufflevector) (.*)")

# A child must not inherit LLVM in the middle of the worker's call.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _triple(instructions: InstructionSet) -> str:
    native = instructions.machine == host_machine()
    return str(llvm.get_process_triple()) if native else f"{instructions.machine}-unknown-linux-gnu"


def _features(instructions: InstructionSet) -> str:
    return ",".join(f"+{name}" for name in sorted(instructions.extensions))


@cache
def _machine(instructions: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(_triple(instructions))
    except RuntimeError as error:
        raise UnavailableError(f"this build of llvmlite cannot compile for {instructions.machine}: {error}") from None
    # The linker that llvmlite has on Windows may put code and constants more than 2 GiB apart.
    reloc, model = ("static", "large") if "windows" in _triple(instructions) else ("pic", "small")
    features = _features(instructions)
    return target.create_target_machine(instructions.model, features, opt=_SPEED_LEVEL, reloc=reloc, codemodel=model)


@contextmanager
def _optimized(source: str, instructions: InstructionSet) -> Iterator[tuple[Any, Any]]:
    """The machine and the module. Each module has a context of its own, so that its constants are freed with it."""
    with _lock, llvm.create_context() as context:
        machine = _machine(instructions)
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{_triple(instructions)}"\n'
        for straight_lines in (True, False):
            with _parsed(header + source, context) as module:
                _optimize(module, machine, straight_lines)
                if not (straight_lines and _may_shift_too_far(str(module))):
                    yield machine, module
                    return


@contextmanager
def _parsed(source: str, context: Any) -> Iterator[Any]:
    try:
        module = llvm.parse_assembly(source, context)
    except RuntimeError as error:
        raise CompileError(f"LLVM could not read the generated code: {error}") from None
    with module:
        try:
            module.verify()  # past this point, LLVM answers bad code by ending the process
        except RuntimeError as error:
            raise CompileError(f"LLVM rejected the generated code: {error}") from None
        yield module


def _optimize(module: Any, machine: Any, straight_lines: bool) -> None:
    with llvm.create_pipeline_tuning_options(_SPEED_LEVEL) as options:
        for switch in _TUNING:
            setattr(options, switch, True)
        options.slp_vectorization = straight_lines
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # llvmlite's `close` finds the empty `_dispose` of another base class first, and leaks every pass.
            llvm.NewPassManager._dispose(passes)
            passes.detach()


def _may_shift_too_far(text: str) -> bool:
    """Whether any lane of a vector may be shifted by a constant that is out of range.

    Vectorizing straight-line code can leave an overlong shift in a lane that is not used. LLVM 19 and 22 take that lane
    for zero on x86, where it is not, and mix it into the result. Such a kernel is compiled again without that pass.
    """
    moves = defaultdict(list)
    for name, operands in _LANE_MOVE.findall(text):
        moves[name].append(operands)
    for bits, amounts in _VECTOR_SHIFT.findall(text):
        sources = [amounts]
        seen: set[str] = set()
        for source in sources:
            if any(not 0 <= int(lane) < int(bits) for lane in re.findall(rf"\bi{bits} (-?\d+)", source)):
                return True
            names = set(re.findall(r"%[^\s,]+", source)) - seen
            seen |= names
            sources += [operands for name in names for operands in moves[name]]
    return False


@llvm_worker.runs
def assembly(source: str, instructions: InstructionSet) -> str:
    with _optimized(source, instructions) as (machine, module):
        return str(machine.emit_assembly(module))


@llvm_worker.runs
def settings(instructions: InstructionSet) -> str:
    """All that the machine code depends on, apart from its source."""
    with _lock:
        version = llvmlite.__version__, llvm.llvm_version_info
        processor = _triple(instructions), instructions.model, _features(instructions)
        return repr((version, processor, _SPEED_LEVEL, _TUNING))


@llvm_worker.runs
def host_name() -> str:
    return str(llvm.get_host_cpu_name())


def object_code(source: str, instructions: InstructionSet) -> bytes:
    @llvm_worker.runs
    def build() -> bytes:
        with _optimized(source, instructions) as (machine, module):
            return bytes(machine.emit_object(module))

    return caches.remembered(build, "object", settings(instructions), source)


class Library:
    """An object file in executable memory, for as long as this lives.

    The C library supplies what `imports` does not. A symbol that neither has is an error here, not a crash later.
    """

    @llvm_worker.runs
    def __init__(self, binary: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with _lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            try:
                # A linker of its own, since one keeps something of every library that it has ever loaded.
                # llvmlite has no JITLink on Windows.
                linker = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)
                tracker = builder.link(linker, "kernel")
            except RuntimeError as error:
                raise DeviceError(f"the generated code could not be loaded: {error}") from None
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        weakref.finalize(self, llvm_worker.post, partial(_unload, tracker, linker)).atexit = False


def _unload(tracker: Any, linker: Any) -> None:
    with _lock:
        tracker.close()
        linker.close()
