"""Options that several commands take."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from coopmat.cli import outputs
from coopmat.errors import InvalidConfigError

DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cuda, vulkan, webgpu, cpu or sim:TARGET; by default, the fastest.")
]
PrecisionOption = Annotated[str, typer.Option(help="full, or fast to allow tf32 and fp8's short sums.")]


def parse_shape(text: str) -> tuple[int, int, int]:
    sizes = re.fullmatch(r"\s*(\d+)\s*[xX×*,]\s*(\d+)\s*[xX×*,]\s*(\d+)\s*", text)
    if sizes is None:
        raise InvalidConfigError(f"a shape reads MxNxK, such as 1024x512x256, not {text!r}")
    return int(sizes[1]), int(sizes[2]), int(sizes[3])


def plot_format(path: Path) -> str:
    """The format that `--plot` asks for. Whatever would stop the drawing is refused now, before the work."""
    from coopmat.bench.report import require_plotting

    if (suffix := path.suffix.lower()) not in (".png", ".svg", ".pdf"):
        raise InvalidConfigError(f"{path}: a plot is a .png, .svg or .pdf file")
    outputs.check_holds_no_weights(path)
    require_plotting()
    return suffix[1:]
