"""`coopmat export`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from coopmat import targets
from coopmat.api.products import plan
from coopmat.cli.options import PrecisionOption, parse_shape
from coopmat.dtypes import DType, as_dtype
from coopmat.launch.spec import Spec
from coopmat.library.gemm import precision as precisions
from coopmat.quant.scheme import QuantScheme
from coopmat.tiles.dot.types import operand_types


class Layout(enum.StrEnum):
    row = "row"
    column = "column"


def _matrix(rows: int, columns: int, dtype: DType | QuantScheme, layout: Layout) -> Spec:
    return Spec((rows, columns), dtype) if layout is Layout.row else Spec((columns, rows), dtype).mT


def export(
    target: Annotated[str, typer.Option(help=f"One of {', '.join(targets.NAMES)}.")],
    shape: Annotated[str, typer.Option(metavar="MxNxK", help="The sizes to plan for. The code takes others too.")],
    dtype: Annotated[str, typer.Option(help="The type of A and B, such as f16, bf16, f32 or i8.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder. Its other files are left alone.")],
    scheme: Annotated[str | None, typer.Option(help="How B is quantized, such as q4s,block=128,scale=f16.")] = None,
    out_dtype: Annotated[str | None, typer.Option(help="The result's type, if not the usual one.")] = None,
    strategy: Annotated[str, typer.Option(help="auto, or a name such as double_buffering.")] = "auto",
    precision: PrecisionOption = "full",
    a_layout: Annotated[Layout, typer.Option(help="Whether A is row-major or column-major.")] = Layout.row,
    b_layout: Annotated[
        Layout | None, typer.Option(help="Likewise B. Weights stored [N, K] are column, the default with --scheme.")
    ] = None,
    out_layout: Annotated[Layout, typer.Option(help="Likewise the result.")] = Layout.row,
) -> None:
    """Write a matmul's code for a target, with a manifest that says how to launch it."""
    m, n, k = parse_shape(shape)
    a = _matrix(m, k, as_dtype(dtype), a_layout)
    if scheme is None:
        b = _matrix(k, n, a.dtype, b_layout or Layout.row)
    else:
        b = _matrix(k, n, QuantScheme(scheme), b_layout or Layout.column)
    types = operand_types(a.dtype, b.dtype if scheme is None else None)
    result = as_dtype(out_dtype or precisions.resolve(*types, None, None, precision).result)
    out = _matrix(m, n, result, out_layout)
    chosen = plan(a, b, out=out, precision=precision, strategy=strategy, target=target)
    typer.echo(f"{chosen}\nwrote {chosen.export(output)}")
