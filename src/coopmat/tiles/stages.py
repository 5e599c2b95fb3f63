"""What one turn of a pipeline hands to its body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

from coopmat.dtypes import DType
from coopmat.errors import CompileError
from coopmat.ir import ops
from coopmat.lang import blocks
from coopmat.lang.blocks import Block
from coopmat.lang.context import builder
from coopmat.lang.storage import Storage
from coopmat.lang.tma import proxy_fence
from coopmat.lang.trace.state import STATIC
from coopmat.lang.values import Index, Value
from coopmat.lang.views import Position, View
from coopmat.quant.reader import Weights
from coopmat.quant.views import QuantizedView
from coopmat.tiles.flow import Cells
from coopmat.tiles.layouts import Place
from coopmat.tiles.slabs import DEPTH, Slab
from coopmat.tiles.steps import Steps
from coopmat.tiles.team import team

T = TypeVar("T")
# Work that a loop has left to do in this turn, which a product may weave between its instructions.
Task = Callable[[], None]


class Turn:
    def __init__(self, steps: Steps, step: Value, tasks: Sequence[Task] = (), *, weaves: bool = False) -> None:
        """With `weaves`, the stages have one reader, which may run `tasks` as soon as it has read them."""
        self.steps, self.step, self.blocks = steps, step, steps.blocks(step)
        self.tasks, self._weaves = list(tasks), weaves
        # Whether the tasks should run as early as they can. Usually they wait for loads, and so are best run late.
        self.is_urgent = False
        # Copies into another stage, which may come anywhere in the turn, and are best spread among its products.
        self.copies: list[Task] = []
        self.loop = builder().region.loop
        self.is_open = True
        # Whether threads have read the stages by ordinary loads: at all, and since their last proxy fence.
        self.was_loaded = self.needs_fence = False
        self.mark = team().products.mark()

    @contextmanager
    def staging(self, slabs: Sequence[Slab], views: Sequence[View]) -> Iterator[tuple[Any, ...]]:
        """The loop's targets."""
        team().turns.append(self)
        pairs = list(zip(slabs, views, strict=True))
        stages = [
            Stage._in_turn(
                self, number, *pairs[number], [each for each in pairs if each[0].beside and each[0].beside[0] == number]
            )
            for number in range(len(self.blocks))
        ]
        yield self.steps.value(self.step), *stages
        team().turns.pop()
        for task in (*self.take_copies(), *self.tasks):
            task()
        self.is_open = False

    def take_tasks(self) -> list[Task]:
        if not self._weaves:
            return []
        tasks, self.tasks = self.tasks, []
        return tasks

    def take_copies(self) -> list[Task]:
        copies, self.copies = self.copies, []
        return copies

    def note_loads(self) -> None:
        self.was_loaded = self.needs_fence = True

    def fence(self) -> None:
        """Lets a product say where the fence goes that must come between its loads and the stage's release."""
        if team().role == "consumer" and builder().region is self.loop:
            proxy_fence()
            self.needs_fence = False


@dataclass(frozen=True, eq=False, repr=False)
class Stage(View):
    """A block in shared memory, for one turn of its pipeline. It is read-only."""

    _turn: Turn = field(metadata=STATIC)
    _number: int = field(metadata=STATIC)
    # The block's, where it is kept in the type that its product takes.
    _dtype: DType = field(metadata=STATIC)

    @staticmethod
    def _in_turn(turn: Turn, number: int, slab: Slab, view: View, planes: Sequence[tuple[Slab, View]]) -> Stage:
        block = turn.blocks[number]
        if slab.coded:
            view = View._of(Codes(block, [(slab, view), *planes]))
        elif len(block.shape) == 1:
            view = view[0]
        kind: Any = CodedStage if slab.coded else Stage
        stage: Stage = kind(view._storage, view._origin, view._axes, view.shape, turn, number, block.dtype)
        return stage

    @property
    def dtype(self) -> DType:
        return self._dtype

    def read(self) -> Any:
        """Its elements as a tile."""
        sizes: Any = self.shape
        return Block._of(self, (0,) * self.ndim, sizes).read()

    def block(self, corner: Position, shape: int | Sequence[int]) -> Block:
        team().choices.observe("cut", self)
        return super().block(corner, shape)

    def window(self, origin: Position, shape: Position) -> View:
        team().choices.observe("cut", self)
        return super().window(origin, shape)

    def take(self, rows: Any, count: Index | None = None, *, run: int = 1) -> View:
        team().choices.observe("cut", self)
        return super().take(rows, count, run=run)

    @property
    def mT(self) -> View:
        return super().swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> View:
        team().choices.observe("cut", self)  # a CPU's stage is a mere block unless it is used as a view
        return super().swapaxes(first, second)

    def _select(self, key: Any) -> View:
        team().choices.observe("cut", self)
        return super()._select(key)

    def __matmul__(self, other: Any) -> Any:
        return blocks.team().dot(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return blocks.team().dot(other, self)

    def _as_stored(self) -> Stage:
        if not self._turn.is_open:
            raise CompileError("a stage lasts for one turn of its pipeline; `.read()` makes a tile that lasts longer")
        return replace(self, _dtype=self._storage.dtype)

    def _loaded(self) -> View:
        """A plain view, for loads that will be made within this turn."""
        self._turn.note_loads()
        stored = self._as_stored()
        return View(stored._storage, stored._origin, stored._axes, stored.shape)

    def _index(self, position: Sequence[Index]) -> ops.Value:
        team().choices.observe("indexing", self)
        return self._loaded()._index(position)

    def _write(self, start: Sequence[Index], data: Value, axis: int, guard: Any) -> NoReturn:
        raise CompileError("a pipeline's stage is read-only")


def span_of(block: Block, slab: Slab) -> tuple[int, int]:
    """How many weights a row of a coded slab covers, and each of its elements. It may cover more than the block."""
    assert isinstance(block._view, QuantizedView)
    each = block._view.encoding.weights_per_item(slab.plane)
    return slab.shape[slab.source_axis] * each, each


class Codes(Storage):
    def __init__(self, block: Block, planes: Sequence[tuple[Slab, View]]) -> None:
        super().__init__(planes[0][1]._storage.buffer, block.dtype, block.shape, None)
        # By their numbers: each that is staged, and how many weights its rows cover.
        self.planes = {slab.plane: (view, span_of(block, slab)[0]) for slab, view in planes}

    def index(self, coordinates: Sequence[Index]) -> NoReturn:
        raise CompileError("a stage of quantized codes can only be multiplied")


@dataclass(frozen=True, eq=False, repr=False)
class CodedStage(Stage):
    """A quantized block whose first plane of codes is in shared memory as it is stored, and perhaps other planes."""

    _storage: Codes = field(metadata=STATIC)

    def _oriented(self, item: Any) -> Any:
        return item.mT if self._axes[0].storage else item

    @property
    def source(self) -> Block:
        block: Block = self._oriented(self._turn.blocks[self._number])
        return block

    def codes(self, *, loaded: bool = True) -> View:
        if loaded:
            self._turn.note_loads()
        view: View = self._oriented(self._storage.planes[0][0])
        return view

    def plane(self, number: int) -> tuple[View, Index] | None:
        """If it is staged: its rows, and how many of the weights that they cover come before the block."""
        if number not in self._storage.planes:
            return None
        self._turn.note_loads()
        (view, span), block = self._storage.planes[number], self.source
        return self._oriented(view), 0 if span == block.shape[DEPTH] else block._corner[DEPTH] % span

    def weights(self, starts: Callable[[], Sequence[Place]], mask: int) -> tuple[list[Weights], Task]:
        """Those of a `reader.Pattern` from each place in the block, and the task that `ahead` gives."""

        def fetch(block: Block) -> tuple[Weights, ...]:
            (top, k), view = block._corner, block._view
            assert isinstance(view, QuantizedView)
            staged = self._storage.planes
            return tuple(view.fetch((top + row, k + column), mask, staged=staged) for row, column in starts())

        unstaged, fetch_next = self.ahead(fetch)
        planes = {number: found for number in self._storage.planes if (found := self.plane(number))}
        return [
            each.completed({number: (view, (row, first + column)) for number, (view, first) in planes.items()})
            for each, (row, column) in zip(unstaged, starts(), strict=True)
        ], fetch_next

    def ahead(self, fetch: Callable[[Block], T]) -> tuple[T, Task]:
        """What `fetch` loaded for this block a turn ago, and a task that has it load for the next one."""
        steps, step = self._turn.steps, self._turn.step
        assert steps.round == steps.stride, "a loop that is unrolled has a body for each step, and so cells for each"

        def load(at: Index) -> T:
            return fetch(self._oriented(steps.blocks(at)[self._number]))

        with steps.anchor.resumed():
            cells = Cells.given("ahead", steps.may_begin, lambda: load(steps.first))
        return cells.get(), lambda: cells.set(load(steps.clamped(step + steps.stride)))
