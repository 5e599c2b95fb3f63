"""Examines one back end for `coopmat doctor`, in a process of its own, since a driver may crash or hang.

Each finding is printed as a line of JSON.
"""

from __future__ import annotations

import json

from coopmat import runtime
from coopmat.errors import CoopmatError, UnavailableError
from coopmat.runtime import Device
from coopmat.runtime.registry import devices_of

# Sets findings apart from whatever a driver prints.
MARK = "finding: "


def _tell(event: str, **details: object) -> None:
    print(f"\n{MARK}{json.dumps({'event': event, **details})}", flush=True)


def _check(device: Device) -> None:
    from coopmat.bench.checks import checks

    listed = list(checks(device))
    _tell("planned", device=device.name, names=[each.name for each in listed])
    for name, run in listed:
        try:
            error, method = run()
            outcome, note = "right" if error <= 1 else "WRONG", f"error {error:.2g} of what is allowed  {method}"
        except UnavailableError as error:
            outcome, note = "not offered", str(error)
        except Exception as error:
            outcome, note = "FAILED", f"{type(error).__name__}: {error}"
        _tell("checked", device=device.name, name=name, outcome=outcome, note=note.strip())


def examine(back_end: str, name: str | None = None) -> None:
    try:
        found = [runtime.device(name)] if name else devices_of(back_end)
    except CoopmatError as error:
        _tell("unavailable", reason=str(error))
        return
    for device in found:
        target = device.target
        limits = (
            f"{target.name}; {target.processors} processors; subgroups of {target.subgroup_size}; "
            f"{target.registers} registers; {target.max_shared_bytes:,} bytes of shared memory"
        )
        details = [limits, " ".join(sorted(target.extensions)), *map(str, target.hardware_mma)]
        _tell("found", device=device.name, description=device.description, driver=device._driver, details=details)
    for device in found:
        _check(device)
