"""What to tell a user whose blocks do not fit in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from coopmat.errors import Location, TargetLimitError
from coopmat.targets import Target
from coopmat.tiles.layouts import Shape

# No size is suggested below this, which is all that `dot` asks of one.
_LEAST = 16
# Of the sums of one product, a workgroup holds no more than so many for each register that a thread has.
_SUMS_PER_REGISTER = 128


def too_large(
    target: Target,
    needed: int,
    blocks: Sequence[tuple[Shape, int]],
    steps: Sequence[int],
    results: Sequence[Shape],
    where: Location | None,
) -> TargetLimitError:
    """`blocks` are those in shared memory, each with its bytes there. `steps` are the pipelines' strides."""
    text = f"this kernel needs {needed:,} bytes of shared memory, and {target.name} allows {target.max_shared_bytes:,}"
    sizes = {size: size for shape, _ in blocks for size in shape}
    others = max(needed - sum(nbytes for _, nbytes in blocks), 0)

    def smaller(shape: Shape) -> Shape:
        return sizes.get(shape[0], shape[0]), sizes.get(shape[1], shape[1])

    def fits() -> bool:
        # Padding does not shrink with a row, so each row is allowed one more line.
        scaled = (
            nbytes * math.prod(smaller(shape)) // math.prod(shape) + 16 * max(smaller(shape))
            for shape, nbytes in blocks
        )
        return others + sum(scaled) <= target.max_shared_bytes

    def crowded() -> list[int]:
        return [
            size
            for shape in results
            if math.prod(smaller(shape)) > target.registers * _SUMS_PER_REGISTER
            for size in shape
        ]

    while not fits() or (crowded() and not target.serial):
        # A shorter step costs the least, unless it is the sums that have no room.
        candidates = [size for size in (*([] if target.serial else crowded()),) if sizes.get(size, 0) > _LEAST]
        candidates = candidates or [size for size in steps if sizes.get(size, 0) > 2 * _LEAST]
        candidates = candidates or [size for size in sizes if sizes[size] > _LEAST]
        if not candidates:
            break
        size = max(candidates, key=sizes.__getitem__)
        sizes[size] = max(sizes[size] // (2 * _LEAST) * _LEAST, _LEAST)
    if not blocks or not fits():
        return TargetLimitError(f"{text}; use fewer or smaller tiles and shared arrays", where)
    shapes = list(dict.fromkeys(shape for shape, _ in blocks))
    now, then = (" and ".join("×".join(map(str, change(shape))) for shape in shapes) for change in (tuple, smaller))
    return TargetLimitError(f"{text}. Its blocks are {now}; blocks of {then} would fit", where)
