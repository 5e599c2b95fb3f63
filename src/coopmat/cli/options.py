"""Options that several commands take."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from coopmat.errors import InvalidConfigError

DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cuda, vulkan, webgpu, cpu or sim:TARGET; by default, the fastest.")
]


def parse_shape(text: str) -> tuple[int, int, int]:
    sizes = re.fullmatch(r"\s*(\d+)\s*[xX×*,]\s*(\d+)\s*[xX×*,]\s*(\d+)\s*", text)
    if sizes is None:
        raise InvalidConfigError(f"a shape reads MxNxK, such as 1024x512x256, not {text!r}")
    return int(sizes[1]), int(sizes[2]), int(sizes[3])
