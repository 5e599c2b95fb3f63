"""GPTQ: a layer's columns are rounded in turn, and those still to come make up for each one's error."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coopmat import runtime
from coopmat.api import products, quantizing
from coopmat.errors import InvalidConfigError, OperandTypeError, OperandValueError
from coopmat.quant import packing, rounding
from coopmat.quant.scheme import QuantScheme, blocks_of, format_of
from coopmat.torch.experts import Experts
from coopmat.torch.survey import Use, Weight
from coopmat.torch.tensors import QuantizedTensor

# So many columns pass their errors on one by one, and then to all the later ones in one product.
_PANEL = 128
# This share of the inputs' mean square is added to each one's, so that directions seldom seen are not trusted.
_DAMPING = 0.01


class Moments:
    """For each matrix of a weight, the sum of its inputs' outer products, and their number."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self.counts: dict[int, int] = {}

    def add(self, rows: Tensor, matrix: int = 0) -> None:
        if rows.numel():
            rows = rows.flatten(0, -2).float() if rows.ndim > 1 else rows[None].float()
            self.sums[matrix] = products.matmul(rows.mT, rows, self.sums.get(matrix))
            self.counts[matrix] = self.counts.get(matrix, 0) + len(rows)


class _Finished(BaseException):
    """Ends a pass that has nothing more to show."""


class _Pass(threading.Thread):
    """The model's run on one sample, as a coroutine: it stops at each layer until that is quantized."""

    def __init__(self, call: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._call, self._go, self._stopped = call, threading.Semaphore(0), threading.Semaphore(0)
        self.waits_for: Weight | None = None
        self.error: BaseException | None = None
        self.is_cancelled = False

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad():
                self._call()
        except _Finished:
            pass
        except BaseException as error:
            self.error = error
        finally:
            self.waits_for = None
            self._stopped.release()

    def _wait(self) -> None:
        self._go.acquire()
        if self.is_cancelled:
            raise _Finished

    def stop_at(self, weight: Weight) -> None:
        self.waits_for = weight
        self._stopped.release()
        self._wait()

    def advance(self) -> None:
        self._go.release()
        self._stopped.acquire()
        if self.error is not None:
            raise self.error

    def cancel(self) -> None:
        self.is_cancelled = True
        self._go.release()
        self.join()


def _call_on(model: nn.Module, sample: object, device: torch.device) -> Callable[[], object]:
    if isinstance(sample, Tensor):
        return lambda: model(sample.to(device))
    if not isinstance(sample, Mapping):
        raise OperandTypeError(
            f"each sample of calibration is a tensor or a dict of keywords, not {type(sample).__name__}"
        )
    return lambda: model(**{key: each.to(device) if isinstance(each, Tensor) else each for key, each in sample.items()})


def _watch(use: Use, weight: Weight, pending: dict[Weight, Moments], undoing: ExitStack) -> None:
    def arrive(rows: Tensor, bounds: Sequence[int] | None = None) -> None:
        if weight in pending and isinstance(own := threading.current_thread(), _Pass):
            for matrix, run in enumerate([rows] if bounds is None else rows.tensor_split(bounds)[:-1]):
                pending[weight].add(run, matrix)
            own.stop_at(weight)

    def before(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        input = next(iter([*args, *kwargs.values()]), None)
        if isinstance(input, Tensor) and input.shape[-1:] == (use.tensor.shape[-1 - use.transposed],):
            arrive(input)

    if isinstance(use.module, Experts):
        use.module._observers = {**use.module._observers, use.attribute: arrive}
        undoing.callback(use.module.__dict__.pop, "_observers", None)
    elif use.tensor.ndim == 2:
        undoing.enter_context(use.module.register_forward_pre_hook(before, with_kwargs=True))


def observe(model: nn.Module, weights: Sequence[Weight], samples: Iterable[object]) -> Iterator[tuple[Weight, Moments]]:
    """Each weight with its inputs, in the order of their use. The caller quantizes it before it takes the next.

    All samples run in step, so a layer sees what the quantized ones before it give, in one pass over any model.
    """
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise OperandTypeError(f"calibration is a list of the model's inputs, not one {type(samples).__name__}")
    if any(each.tensor.is_meta for each in weights):
        raise InvalidConfigError("calibration runs the model, so no weight can be offloaded or on the meta device")
    device = next(model.parameters(), torch.empty(0)).device
    passes = [_Pass(_call_on(model, sample, device)) for sample in samples]
    if not passes:
        raise InvalidConfigError("calibration has no samples")
    pending = {weight: Moments() for weight in weights}
    with ExitStack() as undoing:
        for module in model.modules():
            undoing.callback(setattr, module, "training", module.training)
            module.training = False
        for weight in weights:
            for use in {(use.module, use.attribute): use for use in weight.uses}.values():
                _watch(use, weight, pending, undoing)
        for each in passes:
            each.start()
            undoing.callback(each.cancel)
        ready = passes
        while pending:
            for each in ready:
                each.advance()
            awaited = {each.waits_for for each in passes}
            if (first := next((each for each in pending if each in awaited), None)) is None:
                break
            yield first, pending.pop(first)
            ready = [each for each in passes if each.waits_for is first]
    if pending:
        names = ", ".join(each.name for each in pending)
        warnings.warn(f"no sample reached these layers' inputs, so they are quantized without: {names}", stacklevel=3)
    yield from pending.items()


def _inverse_root(moment: Tensor, count: int) -> Tensor:
    """The upper Cholesky factor of the damped inverse, with a diagonal of ones: how each error is passed on."""
    # With few samples for its width, most of what a matrix shows is chance.
    damping = (_DAMPING + 0.1 * len(moment) / count) * moment.diagonal().mean()
    for _ in range(4):
        damped = moment + damping * torch.eye(len(moment), device=moment.device)
        lower, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if not failed:
            root = torch.linalg.solve_triangular(
                lower.flip(0, 1), torch.eye(len(moment), device=moment.device), upper=True
            )
            return root / root.diagonal()[:, None]
        damping *= 10
    raise OperandValueError("its inputs under calibration have no usable second moments")


def _round_in_turn(
    weights: Tensor, scales: Tensor, shifts: Tensor, levels: Tensor, moment: Tensor, count: int
) -> Tensor:
    """The first three are [rows, columns]. Columns with large inputs go first, while most are left to make up."""
    order = moment.diagonal().argsort(descending=True, stable=True)
    passing, middles = _inverse_root(moment[order][:, order], count), (levels[1:] + levels[:-1]) / 2
    columns, scales, shifts = (each.mT[order].contiguous() for each in (weights, scales, shifts))
    inverses, errors = torch.where(scales == 0, 0, 1 / scales), torch.empty_like(columns[:_PANEL])
    for start in range(0, len(columns), _PANEL):
        stop = min(start + _PANEL, len(columns))
        for at in range(start, stop):
            column = columns[at]
            rounded = torch.addcmul(
                shifts[at], levels[torch.bucketize((column - shifts[at]) * inverses[at], middles)], scales[at]
            )
            error = torch.sub(column, rounded, out=errors[at - start])
            column.copy_(rounded)
            columns[at + 1 : stop].addcmul_(passing[at, at + 1 : stop, None], error, value=-1)
        if stop < len(columns):
            later = columns[stop:]
            products.matmul(passing[start:stop, stop:].mT, errors[: stop - start], later, alpha=-1, out=later)
    return columns[order.argsort()].mT


@torch.no_grad()
def quantize(weight: Weight, moments: Moments, scheme: QuantScheme, method: str) -> QuantizedTensor:
    """The blocks' factors are chosen first, so that columns can be taken in any order and still lie in their own."""
    dense, transposed = weight.tensor, weight.uses[0].transposed
    rows = (dense.mT if transposed else dense).float().cpu().contiguous().numpy().copy()
    if not all(each.isfinite().all() for each in moments.sums.values()):
        raise OperandValueError("its inputs under calibration are not finite")
    seen = {number: each for number, each in moments.sums.items() if each.diagonal().any()}
    importance = np.ones((*rows.shape[:-2], 1, rows.shape[-1]), np.float32)
    for number, moment in seen.items():
        squares = moment.diagonal().cpu().numpy()
        importance.reshape(-1, rows.shape[-1])[number] = np.sqrt(squares / squares.mean() + _DAMPING)
    factors = quantizing.choose_factors(rows, scheme, method, importance if seen else None)
    format, blocks = format_of(scheme), blocks_of(scheme, rows.shape)
    scales, zeros, offsets = (
        packing.per_weight(role, factors, format, blocks, rows.shape) for role in ("scale", "zero_point", "offset")
    )
    assert scales is not None
    shifts = np.float32(0) + (0 if offsets is None else offsets) - (0 if zeros is None else zeros * scales)
    levels = torch.from_numpy(rounding.levels(format.values)).to(dense.device)
    for number, moment in seen.items():
        own = (number,) * (rows.ndim - 2)
        matrices = [
            torch.tensor(np.broadcast_to(each, rows.shape)[own], device=dense.device) for each in (rows, scales, shifts)
        ]
        rows[own] = (
            _round_in_turn(matrices[0], matrices[1], matrices[2], levels, moment, moments.counts[number]).cpu().numpy()
        )
    array = quantizing.encode(rows, factors, scheme, runtime.device("cpu"))
    return QuantizedTensor._of(array.mT if transposed else array, dense.dtype)._moved(dense.device)
