"""`coopmat doctor`."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from coopmat.cli import examination
from coopmat.cli.outputs import check_holds_no_weights
from coopmat.errors import DeviceError, FileError, UnavailableError
from coopmat.files.disk import blame, write_file
from coopmat.runtime.registry import BACK_ENDS

_TITLE = "coopmat doctor's report"
_DEFAULT_REPORT = Path("coopmat-doctor.txt")
_PACKAGES = (
    "coopmat", "numpy", "llvmlite", "ml_dtypes", "safetensors", "typer", "cuda-bindings", "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12", "wgpu", "gguf", "torch", "transformers",
)  # fmt: skip
# Only variables that change which devices there are or how they behave, since others may hold secrets.
_VARIABLES = ("COOPMAT_", "CUDA_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES", "WGPU_", "MVK_CONFIG_")
_NOT_RUN = "not run"
_FAULTS = ("WRONG", "FAILED", "CRASHED")


@dataclass
class _Findings:
    """Of one back end. The report has all the lines, and the terminal only the summary."""

    summary: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)


def _system() -> list[str]:
    def version(name: str) -> str:
        return next((f"{name} {each.version}" for each in metadata.distributions(name=name)), "")

    lines = [
        f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores",
        ", ".join(filter(None, map(version, _PACKAGES))),
    ]
    return lines + [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)]


def _run(arguments: list[str], seconds: float) -> tuple[list[dict[str, Any]], int | None, list[str]]:
    """An examination's findings, its exit status unless it ran out of time, and all else that it printed."""
    program = f"import sys, {examination.__name__} as examination; examination.examine(*sys.argv[1:])"
    command = [sys.executable, "-P", "-X", "faulthandler", "-c", program, *arguments]
    status: int | None
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds)
        output, status = result.stdout, result.returncode
    except subprocess.TimeoutExpired as expired:
        output, status = expired.stdout or b"", None
    lines = [line.rstrip() for line in output.decode(errors="replace").splitlines() if line.strip()]
    marked = [line for line in lines if line.startswith(examination.MARK) and line.endswith("}")]
    events = [json.loads(line.removeprefix(examination.MARK)) for line in marked]
    return events, status, [line for line in lines if line not in marked]


def _examine(arguments: list[str], seconds: float) -> _Findings:
    events, status, printed = _run(arguments, seconds)
    findings, back_end = _Findings(), arguments[-1]
    findings.summary += [f"{back_end}: unavailable. {each['reason']}" for each in events if "reason" in each]
    for found in (each for each in events if each["event"] == "found"):
        own = [each for each in events if each.get("device") == found["device"]]
        results = [(each["outcome"], each["name"], each["note"]) for each in own if each["event"] == "checked"]
        names = next((each["names"] for each in own if each["event"] == "planned"), ["its checks"])
        results += [(_NOT_RUN, name, "") for name in names[len(results) :]]
        counts = Counter(outcome for outcome, _, _ in results)
        lines = [f"  {outcome:12}{name}{note and ': '}{note}" for outcome, name, note in results]
        findings.summary += [
            f"{found['device']}: {found['description']}" + (f" ({found['driver']})" if found["driver"] else ""),
            "  " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()),
            *(line for line in lines if line.lstrip().startswith(_FAULTS)),
        ]
        findings.details += ["", found["device"], *(f"  {line}" for line in found["details"] if line), *lines]
        findings.outcomes += counts
    if status is None:
        findings.summary.append(
            f"  {back_end} was stopped after {seconds:g} s; unless it hung, --seconds gives it longer"
        )
    elif status:
        findings.summary.append(
            f"  {back_end} CRASHED with status {status}, at the first check not run; update its driver"
        )
        findings.outcomes["CRASHED"] += 1
    if printed:
        findings.details += ["", f"{back_end} printed:", *(f"  {line}" for line in printed[-100:])]
    return findings


def _check_destination(path: Path, is_chosen: bool) -> None:
    check_holds_no_weights(path)
    with blame(path):
        if not is_chosen and path.is_file() and not path.read_bytes().startswith(_TITLE.encode()):
            raise FileError("it is not an earlier report; choose another file with --output")


def doctor(
    device: Annotated[str | None, typer.Option("--device", help="Only this one, such as vulkan:1.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=f"By default, {_DEFAULT_REPORT}.")] = None,
    seconds: Annotated[float, typer.Option(min=1, max=86400, help="When to stop checking.")] = 55,
) -> None:
    """Say what this machine has and lacks, check each device against float64, and write a report."""
    path = output or _DEFAULT_REPORT
    _check_destination(path, output is not None)
    system = _system()
    print(*system, "", sep="\n", flush=True)
    tasks = [[device.partition(":")[0], device]] if device else [[each] for each in BACK_ENDS]
    summary, details, outcomes = [], [], Counter[str]()
    with ThreadPoolExecutor(len(tasks)) as pool:
        for findings in pool.map(lambda task: _examine(task, seconds), tasks):
            print(*findings.summary, sep="\n", flush=True)
            summary += findings.summary
            details += findings.details
            outcomes += findings.outcomes
    text = "\n".join([_TITLE, "", *system, "", *summary, *details, ""])
    if len((home := Path.home()).parts) > 1:
        text = text.replace(f"{home}{os.sep}", f"~{os.sep}")
    write_file(path, lambda file: file.write(text.encode(errors="backslashreplace")))
    print(
        f"\nThe report is in {path}. Please send it with any fault, or if this hardware is not in the README's table."
    )
    if faults := sum(outcomes[each] for each in _FAULTS):
        raise DeviceError(f"{faults} of the checks went wrong")
    if not outcomes["right"]:
        raise UnavailableError("nothing could be checked")
