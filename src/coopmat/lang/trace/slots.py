"""For things that choose for themselves how they are kept where paths meet, as tiles do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Slot(ABC):
    """Storage that each path writes, and that is read once they have met."""

    @abstractmethod
    def takes(self, item: object) -> bool:
        """Whether this storage will do for the item. If not, a loop is traced again with a new slot."""

    @abstractmethod
    def write(self, item: Any) -> None: ...

    @abstractmethod
    def read(self) -> object: ...


class Slotted:
    __slots__ = ()

    @property
    def _is_visible(self) -> bool:
        """Whether every path to here has passed the place where it was made."""
        raise NotImplementedError

    def _slot(self, items: Sequence[object], entry: object = None) -> Slot:
        """One that takes all of `items`, of which this is one. A loop gives the `entry` that it starts with.

        It raises `MismatchError` if there is none.
        """
        raise NotImplementedError

    def _first_slot(self) -> Slot | None:
        """A guess for a loop that starts with this; None to wait for what its body gives."""
        raise NotImplementedError
