"""The `coopmat` command."""

from __future__ import annotations

import sys

import typer

from coopmat.cli import benchmarks, caches, devices, export, layout, products, quantize
from coopmat.errors import CoopmatError

app = typer.Typer(
    help="Tensor-core kernels in Python, for any GPU or CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    devices.devices, products.matmul, benchmarks.bench, export.export, layout.layout, quantize.quantize, caches.cache
):  # fmt: skip
    app.command()(command)


def main() -> None:
    try:
        app()
    except CoopmatError as error:
        sys.exit(f"coopmat: {error}")
