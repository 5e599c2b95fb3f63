"""The `coopmat` command."""

from __future__ import annotations

import io
import sys
from typing import Any, TextIO

import typer

from coopmat.cli import benchmarks, caches, devices, doctor, export, layout, products, quantize
from coopmat.errors import CoopmatError

app = typer.Typer(
    help="Tensor-core kernels in Python, for any GPU or CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    devices.devices, doctor.doctor, products.matmul, benchmarks.bench, export.export, layout.layout, quantize.quantize,
    caches.cache,
):  # fmt: skip
    app.command()(command)


class _Pipe(io.FileIO):
    """Drops what is written once its reader has gone, so that `| head` does not stop a command from writing files."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _outliving_its_reader(stream: TextIO) -> TextIO:
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__) or stream.isatty():
        return stream
    stream.flush()
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def main() -> None:
    sys.stdout, sys.stderr = _outliving_its_reader(sys.stdout), _outliving_its_reader(sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows, or an ASCII locale, lacks our symbols
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except CoopmatError as error:
        sys.exit(f"coopmat: {error}")
