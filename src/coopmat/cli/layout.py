"""`coopmat layout`."""

from __future__ import annotations

import colorsys
import enum
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

from coopmat.cli.options import parse_shape, plot_format
from coopmat.errors import InvalidConfigError, UnavailableError
from coopmat.files import disk
from coopmat.targets import MmaConfig, Role, Target, as_target

_INCHES_PER_CELL = 0.42
# Stepping round the colour wheel by this keeps neighbouring lanes far apart, however many there are.
_GOLDEN_RATIO = 0.618


class KindChoice(enum.StrEnum):
    cmma = "cmma"
    mma = "mma"
    wgmma = "wgmma"


class RoleChoice(enum.StrEnum):
    a = "a"
    b = "b"
    acc = "acc"


class Grid(NamedTuple):
    """For each place in a fragment, the first lane that holds it, and as which of its elements."""

    title: str
    lanes: NDArray[Any]
    elements: NDArray[Any]

    def label(self, row: int, column: int) -> str:
        return f"{self.lanes[row, column]}:{self.elements[row, column]}"


def _grid(config: MmaConfig, role: Role) -> Grid:
    layout = getattr(config._layouts, role)
    lanes, elements = np.zeros((2, *layout.shape), int)
    for lane in reversed(range(layout.lane_count)):
        place = layout.coordinates(lane, np.arange(layout.length))
        lanes[place], elements[place] = lane, np.arange(layout.length)
    axes = {"a": "M × K", "b": "K × N", "acc": "M × N"}[role]
    title = f"{role} ({axes}): {lanes.shape[0]} × {lanes.shape[1]} of {config._dtype_of(role)}, {layout.length} a lane"
    copies = layout.lane_count * layout.length // lanes.size
    title += f"; {copies} lanes hold each, and the first is shown" if copies > 1 else ""
    return Grid(title, lanes, elements)


def _colour(lane: int) -> tuple[float, float, float]:
    return colorsys.hls_to_rgb(lane * _GOLDEN_RATIO % 1, 0.78, 0.65)


def _show(heading: str, grids: Sequence[Grid]) -> None:
    from rich.color import Color
    from rich.console import Console
    from rich.style import Style
    from rich.text import Text

    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(heading, style="bold")
    for grid in grids:
        console.print(f"\n{grid.title}")
        rows, columns = grid.lanes.shape
        width, margin = len(f" {grid.lanes.max()}:{grid.elements.max()}"), len(f"{rows - 1} ")
        # What is too wide for the terminal continues below.
        band = 1 << max(1, (console.width - margin) // width).bit_length() - 1
        for first in range(0, columns, band):
            shown = range(first, min(first + band, columns))
            console.print(" " * margin + "".join(f"{column:{width}}" for column in shown), style="dim")
            for row in range(rows):
                line = Text.assemble((f"{row} ".rjust(margin), "dim"))
                for column in shown:
                    background = Color.from_rgb(*(255 * each for each in _colour(grid.lanes[row, column])))
                    line.append(grid.label(row, column).rjust(width), Style(color="black", bgcolor=background))
                console.print(line)


def _picture(heading: str, grids: Sequence[Grid], format: str) -> bytes:
    from matplotlib.figure import Figure

    heights = [len(grid.lanes) + 2 for grid in grids]
    widest = max(16, *(grid.lanes.shape[1] for grid in grids))
    figure = Figure(figsize=((widest + 2) * _INCHES_PER_CELL, (sum(heights) + 2) * _INCHES_PER_CELL / 2))
    panels = figure.subplots(len(grids), squeeze=False, height_ratios=heights, gridspec_kw={"hspace": 0.15})[:, 0]
    figure.subplots_adjust(left=1.5 / (widest + 2), right=1 - 0.5 / (widest + 2), bottom=0.04, top=0.96)
    for axes, grid in zip(panels, grids, strict=True):
        axes.imshow([[_colour(lane) for lane in row] for row in grid.lanes], aspect=0.5, interpolation="none")
        for row, column in np.ndindex(grid.lanes.shape):
            axes.text(column, row, grid.label(row, column), ha="center", va="center", fontsize=6, in_layout=False)
        axes.set(xticks=range(grid.lanes.shape[1]), yticks=range(len(grid.lanes)), anchor="W")
        axes.set_title(f"{heading}\n{grid.title}" if grid is grids[0] else grid.title, loc="left", fontsize=8)
        axes.tick_params(labelsize=6, length=0)
    figure.savefig(buffer := io.BytesIO(), format=format, dpi=110, bbox_inches="tight")
    return buffer.getvalue()


def _find(target: Target, kind: KindChoice | None, a: str, b: str | None, **wanted: Any) -> MmaConfig:
    kinds = {config.kind for config in target.mma}
    chosen: Any = kind.value if kind else "mma" if "mma" in kinds else "cmma"
    config = target.find_mma(a, b, kind=chosen, **wanted)
    if config._layouts is None:
        raise UnavailableError(f"{config} is opaque on {target.name}: only the driver knows which lane holds what")
    return config


def layout(
    target: Annotated[str, typer.Argument(help="An architecture, such as sm_90a or gfx942.")],
    kind: Annotated[KindChoice | None, typer.Option(help="By default mma, where the target has it.")] = None,
    dtype: Annotated[str, typer.Option(help="The element type of A.")] = "f16",
    b_dtype: Annotated[str | None, typer.Option(help="That of B, if it is another.")] = None,
    acc_dtype: Annotated[str | None, typer.Option(help="That of the accumulator; by default, the widest.")] = None,
    scale: Annotated[str | None, typer.Option(help="The scale type of a block-scaled product.")] = None,
    shape: Annotated[str | None, typer.Option(help="MxNxK; by default, the target's best.")] = None,
    role: Annotated[RoleChoice | None, typer.Option(help="Only this fragment.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it in this .png, .svg or .pdf file instead.")] = None,
) -> None:
    """Show which lane holds which element of a matrix instruction's fragments."""
    chosen = as_target(target.removeprefix("sim:"))
    sizes = None if shape is None else parse_shape(shape)
    config = _find(chosen, kind, dtype, b_dtype, acc=acc_dtype, scale=scale, shape=sizes)
    # wgmma reads B from shared memory, so no lane holds it.
    held: list[Role] = ["a", "acc"] if config.kind == "wgmma" else ["a", "b", "acc"]
    grids = [_grid(config, each) for each in held if role in (None, each)]
    if not grids:
        raise InvalidConfigError("wgmma reads B from shared memory, so no lane holds it; choose a or acc")
    heading = f"{chosen.name}: {config}. Each cell is lane:element."
    if plot is None:
        _show(heading, grids)
    else:
        format = plot_format(plot)
        disk.write_file(plot, lambda file: file.write(_picture(heading, grids, format)))
