"""A matrix against a few dozen vectors, on the matrix unit, straight from global memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from coopmat import lang as cm
from coopmat.dtypes import uint8
from coopmat.ir import Geometry
from coopmat.library.gemm.schedule import Work
from coopmat.library.gemv.base import Matvec
from coopmat.library.gemv.partials import Partials
from coopmat.tiles.dot.runs import Products


@dataclass(frozen=True)
class ByMma(Matvec):
    """Each subgroup takes all the block's rows, and the subgroups take the steps of K in turn."""

    products: Products
    occupancy: int
    # Whether the weights never change, so that they may be read before the previous launch has ended.
    settled: bool

    @property
    def geometry(self) -> Geometry:
        return Geometry((self.threads, 1, 1), occupancy=self.occupancy)

    def enter(self) -> None:
        if self.settled:
            cm.release_next_launch()
        else:
            super().enter()

    def describe(self) -> dict[str, str]:
        return {
            "block": f"{self.block.m}×{self.block.n}; {self.threads} threads split K in steps of {self.step}",
            "tile": self.products.describe(),
        }

    def _multiply(self, work: Work) -> None:
        subgroups, whole, products = self.threads // cm.subgroup_size(), self._whole_steps(work), self.products
        first, sums = work.first + cm.subgroup_id(), products.zeros()
        if products.table:
            products = replace(products, entries=cm.shared(products.shared_bytes, uint8))
        if work.first < whole:
            fetched = products.fetch(work.a, work.top, min(first, whole - 1) * self.step, self.step, False)
            self._get_ready(products)
            for step in range(first, whole, subgroups):
                runs = products.load_vectors(work.b, work.left, step * self.step, self.step, False)
                sums = products.add(fetched, runs, self.step, sums)
                if step + subgroups < whole:
                    fetched = products.fetch(work.a, work.top, (step + subgroups) * self.step, self.step, False)
        else:
            self._get_ready(products)
        rest, length = cm.maximum(whole, work.first) * self.step, products.shortest_step
        end = cm.minimum(work.last * self.step, work.a.shape[1])
        for k in range(rest + cm.subgroup_id() * length, end, subgroups * length):
            last = products.fetch(work.a, work.top, k, length, True)
            sums = products.add(last, products.load_vectors(work.b, work.left, k, length, True), length, sums)
        partials = Partials(subgroups, max(self.block.n, products.mma.n), self.block.m)
        memory = partials.allocate()
        products.store(sums, partials.part(memory, cm.subgroup_id()), 0, 0)
        self._add_up(partials.whole(memory, self.block.n), work)

    def _get_ready(self, products: Products) -> None:
        """What can be done while the first weights are on their way."""
        if products.table and products.entries is not None:
            products.table.fill(products.entries, self.threads // cm.subgroup_size())
            cm.barrier()
        if self.settled:
            cm.await_previous_launch()
