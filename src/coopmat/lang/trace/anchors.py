"""Places in a kernel at which code is written later, once it is known what is needed there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from coopmat.lang.context import builder, current
from coopmat.lang.trace.jumps import Exit
from coopmat.lang.trace.slots import Slot, Slotted


class Anchor(Slotted):
    def __init__(self) -> None:
        self.region = builder().region
        # An exit that jumps nowhere leaves only its assignments behind.
        self._marker = Exit(self.region, {})
        self.region.block.append(self._marker)
        self._number = len(current().exits)
        current().exits.append(self._marker)

    def precedes(self, other: Anchor) -> bool:
        return self._number < other._number

    @property
    def is_abandoned(self) -> bool:
        """Whether it was in a loop's body that has been traced again since."""
        return self._marker.abandoned

    @property
    def is_in_this_loop(self) -> bool:
        """Whether it is passed again each time that the point being built is."""
        return self.region.loop is builder().region.loop

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Emits here. The code may use only values that came before the anchor, and its own are seen after it."""
        build = builder()
        with build.resumed(self.region):
            build.region.inlined = True
            yield
            self._marker.assignments += build.region.block

    def _slot(self, items: Sequence[object], entry: object = None) -> Slot:
        return _Meeting()

    def _first_slot(self) -> Slot:
        # Nothing may be written at the old place for a thing that the loop goes on to change.
        return _Meeting()

    @property
    def _is_visible(self) -> bool:
        return self.region.is_visible


class _Meeting(Slot):
    """Where paths with different anchors meet, the anchor is there."""

    def takes(self, item: object) -> bool:
        return True

    def write(self, item: Any) -> None:
        pass

    def read(self) -> Anchor:
        return Anchor()
