"""What each architecture offers: limits, matrix configurations and lane layouts."""

from __future__ import annotations

from functools import cache

from coopmat.errors import InvalidConfigError
from coopmat.targets import amd, apple, cpu, nvidia, vulkan, webgpu
from coopmat.targets.layouts import LaneLayout
from coopmat.targets.mma import Kind, MmaConfig, Role
from coopmat.targets.target import Feature, Target

__all__ = ["NAMES", "Feature", "Kind", "LaneLayout", "MmaConfig", "Role", "Target", "as_target"]

_DESCRIBERS = {
    name: family.describe for family in (nvidia, amd, apple, vulkan, webgpu, cpu) for name in family.ARCHITECTURES
}
NAMES = tuple(_DESCRIBERS)


@cache
def _named(name: str) -> Target:
    target: Target = _DESCRIBERS[name](name)
    return target


def as_target(target: str | Target) -> Target:
    """The target of this name, such as "sm_90a", "gfx942", "apple7", "vulkan", "webgpu" or "cpu"."""
    if isinstance(target, Target):
        return target
    if target not in NAMES:
        raise InvalidConfigError(f"there is no target named {target!r}; choose from {', '.join(NAMES)}")
    return _named(target)
