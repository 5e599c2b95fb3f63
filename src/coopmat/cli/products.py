"""`coopmat matmul`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from coopmat import runtime
from coopmat.api.creation import asarray, empty
from coopmat.api.products import plan
from coopmat.api.quantized import QuantArray
from coopmat.bench.accuracy import worst_error
from coopmat.cli import files
from coopmat.cli.options import DeviceOption, PrecisionOption, parse_shape
from coopmat.dtypes import DType, as_dtype
from coopmat.errors import DeviceError, InvalidConfigError
from coopmat.launch.spec import as_array_dtype
from coopmat.library.gemm import precision as precisions
from coopmat.library.gemm.problem import result_shape
from coopmat.runtime import Device
from coopmat.tiles.dot.types import operand_types

_CHECKED_ROWS = 256
_TIMED_SECONDS = 0.05


def matmul(
    a: Annotated[str | None, typer.Argument(help="A .npy, .safetensors[:NAME] or .gguf[:NAME] file.")] = None,
    b: Annotated[str | None, typer.Argument(help="Another.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npy or .safetensors file.")] = None,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="B is stored [N, K], as weights are.")] = False,
    shape: Annotated[str | None, typer.Option(help="MxNxK of generated operands; by default 1024x1024x1024.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Their element type; by default f16.")] = None,
    out_dtype: Annotated[str | None, typer.Option(help="The result's element type.")] = None,
    precision: PrecisionOption = "full",
    strategy: Annotated[str, typer.Option(help="auto, tuned, or a strategy's name.")] = "auto",
    device: DeviceOption = None,
) -> None:
    """Multiply two files. With none, multiply random operands, and time and check the result."""
    if (a is None) != (b is None) or (a is not None and (shape or dtype)):
        raise InvalidConfigError("give either two files, or --shape and --dtype")
    chosen = runtime.device(device)
    if a is not None and b is not None:
        left, right = files.read_array(a), files.read_array(b)
        right = right.mT if transpose_b and right.ndim > 1 else right
    else:
        left, right = _generate(parse_shape(shape or "1024x1024x1024"), as_array_dtype(dtype or "f16"), chosen)
        right = np.asfortranarray(right) if transpose_b else right
    wanted = None if out_dtype is None else as_array_dtype(out_dtype)
    given = [None if isinstance(each, QuantArray) else as_dtype(each.dtype) for each in (left, right)]
    types = precisions.resolve(*operand_types(*given), wanted, None, precision)
    if output is not None:
        files.check_array_destination(output, types.result)
    out = empty(result_shape(left.shape, right.shape), types.result, device=chosen)
    operands = asarray(left, device=chosen), asarray(right, device=chosen)
    product = plan(*operands, out=out, precision=precision, strategy=strategy)
    result = product(*operands, out=out).numpy()
    print(f"device  {chosen.name}: {chosen.description}\nplan    {product}")
    if a is None and result.size:
        seconds = _time(chosen, lambda: product(*operands, out=out))
        rate = 2 * result.size * left.shape[1] / seconds
        print(f"rate    {rate / 1e9:,.1f} billion operations a second ({seconds * 1e6:,.1f} µs)")
        _check(left, right, result, types)
    corner = result[(0,) * (result.ndim - 2) + (slice(4),) * min(result.ndim, 2)] if result.size else result
    text = np.array2string(
        np.asarray(corner, np.float64 if types.result.is_float else None), precision=4, prefix=" " * 8
    )
    print(f"result  {types.result}{list(result.shape)}, beginning\n        {text}")
    if output is not None:
        files.write_array(output, result)


def _generate(sizes: tuple[int, int, int], dtype: DType, device: Device) -> tuple[NDArray[Any], NDArray[Any]]:
    (m, n, k), generator = sizes, np.random.default_rng(0)

    def random(*shape: int) -> NDArray[Any]:
        if dtype.is_float:
            return generator.standard_normal(shape, np.float32).astype(dtype.numpy)
        return generator.integers(-3 * dtype.is_signed, 4, shape, np.int8).astype(dtype.numpy)

    try:
        return random(m, k), random(k, n)
    except (MemoryError, ValueError):
        raise DeviceError(f"the host cannot hold operands of {m}×{n}×{k}") from None


def _time(device: Device, run: Callable[[], object]) -> float:
    once = device._time(lambda _: run())
    if once > 10 * _TIMED_SECONDS:
        return once
    count = max(1, min(100, int(_TIMED_SECONDS / once)))
    return statistics.median(device._time(lambda _: [run() for _ in range(count)]) for _ in range(3)) / count


def _check(left: NDArray[Any], right: NDArray[Any], result: NDArray[Any], types: precisions.Precision) -> None:
    rows = np.unique(np.linspace(0, len(left) - 1, _CHECKED_ROWS).astype(int))
    a, b, got = (each.astype(np.float64) for each in (left[rows], right, result[rows]))
    exact = a @ b
    out = types.result
    if types.epilogue.is_integer:
        exact = exact.astype(np.int64).astype(out.numpy).astype(np.float64)
    else:  # what lies beyond the type's range has rightly saturated or overflowed
        low, high = map(float, out.bounds)
        exact, got = np.clip(exact, low, high), np.clip(got, low, high)
    worst = worst_error(got, exact, np.sqrt((a * a) @ (b * b)), len(b), types)
    largest = abs(got - exact).max()
    print(f"error   at most {largest:.3g} against float64 over {len(rows)} rows: {worst:.2f} of what the types allow")
    if not worst <= 1:
        raise DeviceError("the result is wrong; please report this")
