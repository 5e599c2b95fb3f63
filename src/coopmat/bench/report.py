"""Results as text, JSON and a picture."""

from __future__ import annotations

import dataclasses
import io
import json
import statistics
from collections.abc import Sequence

from coopmat.bench.trials import Result
from coopmat.errors import UnavailableError
from coopmat.runtime import Device


def heading(width: int) -> str:
    return f"{'case':{width}} {'µs':>10} {'peer µs':>10} {'ratio':>6} {'rate':>15}"


def row(result: Result, width: int) -> str:
    rate = f"{result.work / result.seconds / 1e12:.4g} {result.unit}" if result.work else ""
    times = f"{result.seconds * 1e6:10.1f} {result.peer_seconds * 1e6:10.1f}"
    return f"{result.case:{width}} {times} {result.ratio:6.3f} {rate:>15}  {result.note}".rstrip()


def _groups(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.group, result.peer), []).append(result)
    return groups


def summary(results: Sequence[Result], device: Device) -> str:
    lines = [f"{device.description}:"] if results[0].group else []
    for (group, peer), members in _groups(results).items():
        ratios = [result.ratio for result in members]
        lines.append(
            f"{group or device.description}, against {peer}: geometric mean {statistics.geometric_mean(ratios):.3f}, "
            f"least {min(ratios):.3f}, greatest {max(ratios):.3f}"
        )
    return "\n".join(lines)


def as_json(results: Sequence[Result], device: Device) -> bytes:
    cases = [dataclasses.asdict(result) | {"ratio": result.ratio} for result in results]
    return json.dumps({"device": device.name, "description": device.description, "cases": cases}, indent=1).encode()


def require_plotting() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UnavailableError('plots need matplotlib; `pip install ".[plot]"` in a clone of coopmat') from None


def as_picture(results: Sequence[Result], device: Device, format: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.3 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    for members in _groups(results).values():
        bars = axes.barh([result.case for result in members], [result.ratio for result in members])
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=f"speed relative to {results[0].peer}", title=device.description)
    figure.savefig(buffer := io.BytesIO(), format=format, dpi=110)
    return buffer.getvalue()
