"""`coopmat quantize`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from coopmat.api import quantizing
from coopmat.api.quantized import QuantArray
from coopmat.cli import outputs
from coopmat.errors import FileError, InvalidConfigError, OperandValueError
from coopmat.files import safetensors_files
from coopmat.files.checkpoints import load
from coopmat.files.disk import blame, check_destination
from coopmat.files.entries import Contents, Entry, Packing, Part
from coopmat.quant.scheme import QuantScheme, blocks_of

_WIDE_FLOATS = ("F16", "BF16", "F32", "F64")
# A tensor of three axes with a shorter side than this is a convolution's filter, not a stack of matrices.
_SHORTEST_STACKED_SIDE = 16
# The error is measured over about this many weights at a time.
_PIECE = 1 << 20


def _reason_to_keep(name: str, form: Part | Packing, skip: list[str]) -> str | None:
    if isinstance(form, Packing):
        return f"already {form.scheme}"
    if any(fnmatchcase(name, pattern) for pattern in skip):
        return "skipped"
    shortest = {2: 2, 3: _SHORTEST_STACKED_SIDE}.get(len(form.shape))
    if shortest is None or min(form.shape[-2:]) < shortest or not form.nbytes:
        return "not a matrix"
    if form.dtype not in _WIDE_FLOATS:
        return form.dtype
    return next((f"a {word}" for word in ("bias", "scale") if word in name.rpartition(".")[2]), None)


def _errors(weights: NDArray[Any], quantized: QuantArray) -> tuple[float, float]:
    """The norm of the difference over that of the weights, and the largest difference."""
    extent = blocks_of(quantized.scheme, weights.shape)[0] or 1
    step = extent * max(1, _PIECE // (extent * weights[0].size))
    noise = signal = largest = 0.0
    for first in range(0, len(weights), step):
        exact = weights[first : first + step].astype(np.float64)
        difference = quantized[first : first + step].numpy() - exact
        noise, signal = noise + np.vdot(difference, difference), signal + np.vdot(exact, exact)
        largest = max(largest, difference.max(), -difference.min())
    return math.sqrt(noise / signal) if signal else 0.0, largest


def _convert(path: Path, name: str, entry: Entry, packing: Packing, report: Callable[[str], None]) -> Contents:
    assert isinstance(entry.form, Part)
    with blame(path, name):
        weights = entry.form.typed(*entry.fetch())
        try:
            quantized = quantizing.quantize(weights, packing.scheme)
        except OperandValueError as error:
            raise FileError(f"{error}; --skip keeps a tensor as it is") from None
        relative, largest = _errors(weights, quantized)
    report(f"error {relative:.2%} rms, {largest:.3g} at most")
    return packing.take_apart(quantized)


def _keep(entry: Entry, reason: str, report: Callable[[str], None]) -> Contents:
    contents = entry.fetch()
    report(f"kept: {reason}")
    return contents


def quantize(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A safetensors or GGUF file.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="The safetensors file to write.")],
    scheme: Annotated[str, typer.Option(help="Such as q4s,block=128,scale=f16 or q8_0 or mxfp4.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Keep these as they are: '*embed*'. May be repeated.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT even if it holds other tensors.")] = False,
) -> None:
    """Quantize a checkpoint's matrices, one at a time, and copy everything else."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import DownloadColumn, Progress

    chosen, skip = QuantScheme(scheme), skip or []
    quantizing.check_method(chosen, "nearest")
    checkpoint = load(source)
    check_destination(destination)
    if destination.exists() and destination.samefile(source):
        raise FileError(f"{destination}: it is the input, whose weights would be lost; choose another file")
    entries = {name: checkpoint._entry(name) for name in checkpoint}
    if not force:
        outputs.check_earlier_output(destination, outputs.held_by(destination, "pass --force"), entries)
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in entries):
            raise InvalidConfigError(f"--skip {pattern!r} matches no whole name in {source}; * stands for any text")

    terminal = Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=terminal, redirect_stdout=Console().is_terminal
    )
    total = sum(entry.nbytes for entry in entries.values())
    task = progress.add_task("Quantizing", total=total)
    labels = {name: "×".join(map(str, entry.form.shape)) for name, entry in entries.items()}
    name_width, shape_width = (max(map(len, each), default=0) for each in (labels, labels.values()))

    def report(name: str, outcome: str) -> None:
        print(f"{name:{name_width}}  {labels[name]:>{shape_width}}  {outcome}", flush=True)
        progress.advance(task, entries[name].nbytes)

    results = {}
    for name, entry in entries.items():
        form, tell = entry.form, functools.partial(report, name)
        if reason := _reason_to_keep(name, form, skip):
            results[name] = Entry(form, functools.partial(_keep, entry, reason, tell))
        else:
            packing = Packing(chosen, form.shape, len(form.shape) - 1)
            with blame(source, name):
                blocks_of(chosen, form.shape)
            results[name] = Entry(packing, functools.partial(_convert, source, name, entry, packing, tell))
    with progress:
        safetensors_files.write(destination, results, checkpoint.metadata)
    count = sum(results[name].form != entry.form for name, entry in entries.items())
    sizes = f"{decimal(total)} became {decimal(sum(entry.nbytes for entry in results.values()))}"
    print(f"wrote {destination}: {count} of {len(entries)} tensors quantized to {chosen}; {sizes}")
