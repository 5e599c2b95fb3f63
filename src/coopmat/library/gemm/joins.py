"""Adds up the splits of K inside a cluster, which spares them a trip through global memory and a second kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coopmat import lang as cm
from coopmat.dtypes import DType
from coopmat.lang import Fragment, Value, View
from coopmat.lang.pipelines import MbarrierArray
from coopmat.lang.values import Index

# So many sums make the widest store.
RUN = 4


class Inbox(NamedTuple):
    sums: View
    arrived: MbarrierArray


@dataclass(frozen=True)
class Join:
    """Each workgroup finishes the sums of a few subgroups, and sends those of its others to whichever does."""

    splits: int
    subgroups: int
    # How many sums a subgroup holds.
    length: int
    dtype: DType

    @property
    def owned(self) -> int:
        """How many subgroups' sums a workgroup finishes. The last ranks may have fewer, or none."""
        return -(-self.subgroups // self.splits)

    @property
    def _received_bytes(self) -> int:
        return (self.splits - 1) * self.length * self.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        return self.owned * (self._received_bytes + 16)

    def prepare(self) -> Inbox:
        """Its sums are [owned subgroup, sender, run, each lane's sums of that run]."""
        width = cm.subgroup_size() * RUN
        sums = cm.shared((self.owned, self.splits - 1, self.length // width, width), self.dtype)
        return Inbox(sums, cm.mbarriers(self.owned, arrivals=1))

    def add_up(self, inbox: Inbox, parts: Sequence[Fragment], finish: Callable[[Sequence[Fragment]], None]) -> None:
        """Calls `finish` with the totals, in the one workgroup that owns this subgroup's."""
        (owner, slot), rank = divmod(cm.subgroup_id(), self.owned), cm.cluster_rank()
        elements = [element for part in parts for element in part.elements]
        runs = [cm.vector(elements[start : start + RUN]) for start in cm.unroll(0, len(elements), RUN)]
        sums, arrived = inbox.sums[slot], inbox.arrived[slot]
        if owner != rank:
            for number, run in enumerate(runs):
                cm.cluster_store(sums, self._place(rank, owner, number), run, rank=owner, barrier=arrived)
        else:
            if cm.lane_id() == 0:
                arrived.arrive(expect_bytes=self._received_bytes)
            arrived.wait(0)
            totals, each = [self._total(sums, number, run) for number, run in enumerate(runs)], len(runs) // len(parts)
            finish([part.type.from_elements(totals[at * each : (at + 1) * each]) for at, part in enumerate(parts)])

    def _place(self, sender: Index, owner: Index, number: int) -> tuple[Index, Index, Index]:
        """Where a run lands in the owner's inbox. The owner sends nothing, so the last rank uses its place."""
        return (
            cm.minimum(cm.where(sender == self.splits - 1, owner, sender), self.splits - 2),
            number,
            cm.lane_id() * RUN,
        )

    def _total(self, sums: View, number: int, own: Value) -> Value:
        """In the order of the ranks, whichever is the owner's, so that equal rows give equal bits."""
        rank, senders = cm.cluster_rank(), cm.unroll(self.splits if self.splits > 2 else 1)
        sent = [sums.load(self._place(sender, rank, number), RUN, checked=False) for sender in senders]
        parts = [own, *sent] if self.splits == 2 else [cm.where(at == rank, own, each) for at, each in enumerate(sent)]
        total: Value = functools.reduce(operator.add, parts)
        return total
