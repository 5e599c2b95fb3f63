"""Fits the costs in `coopmat/library/gemm/planning/fitted.py` to timings on a CUDA card.

    python benchmarks/fit_costs.py measure dense.json --weights dense
    python benchmarks/fit_costs.py measure quantized.json --weights quantized
    python benchmarks/fit_costs.py measure backward.json --weights quantized --backward
    python benchmarks/fit_costs.py measure older.json --weights both --as sm_80
    python benchmarks/fit_costs.py fit dense.json quantized.json backward.json older.json

`measure` needs PyTorch, and `fit` SciPy but no card. The shapes are drawn at random, and are never a suite's.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import coopmat as cm
from coopmat import codegen
from coopmat.api.arguments import Arguments
from coopmat.api.call import Call
from coopmat.bench.cases import LAYERS, OTHER_LAYERS
from coopmat.bench.imitation import imitate
from coopmat.bench.quantized import SCHEMES
from coopmat.codegen.cuda import nvrtc
from coopmat.library.gemm.planning import planner
from coopmat.library.gemm.planning.fitted import FITTED, Costs
from coopmat.library.gemm.sequence import LaunchSequence
from coopmat.quant import orders
from coopmat.quant.tensor import planes_of, with_planes
from coopmat.runtime import Origin
from coopmat.targets import nvidia
from coopmat.targets.target import Rates

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)
# Clocks in a second, under load.
_CLOCK = 1.75e9
# Each layer's weights serve so many values of M. Their copies take turns until they total so many bytes.
_HEIGHTS, _ROTATED_BYTES, _ROUNDS = 5, 150_000_000, 3


class Case(NamedTuple):
    scheme: str
    n: int
    k: int
    m: int
    # Whether it multiplies by the weights' transpose, as a layer's backward pass does.
    backward: bool = False

    @property
    def sides(self) -> tuple[int, int]:
        """The widths of the other operand and of the result."""
        return (self.n, self.k) if self.backward else (self.k, self.n)

    def oriented(self, weights: Any) -> Any:
        return weights if self.backward else weights.mT

    def plan(self, target: cm.Target, strategy: str | cm.Strategy = "auto") -> LaunchSequence:
        weights = cm.Spec((self.n, self.k), self.scheme)
        if self.scheme != "bf16":
            weights._tensor = weights._tensor._replace(encoding=orders.prepared(weights._tensor.encoding, target))
        x = cm.Spec((self.m, self.sides[0]), "bf16")
        return cm.plan(x, self.oriented(weights), target=target, strategy=strategy)._sequence


def draw(schemes: list[str], layers: int, seed: int, backward: bool) -> Iterator[Case]:
    """M is log-uniform, with a value in each fifth of its range."""
    generator = random.Random(seed)
    for scheme in itertools.islice(itertools.cycle(schemes), layers):
        n, k = LAYERS[0]
        while (n, k) in LAYERS + OTHER_LAYERS:
            n, k = (round(8 * 16 ** generator.random()) * 128, round(4 * 16 ** generator.random()) * 256)
        for part in range(_HEIGHTS):
            yield Case(scheme, n, k, round(9 * 400 ** ((part + generator.random()) / _HEIGHTS)), backward)


def contenders(target: cm.Target, count: int, case: Case) -> list[cm.Strategy]:
    """The designs that the model likes best, of each strategy that it has to rank."""
    auto = case.plan(target)
    found = [auto.strategy]
    for sequence in planner.contest(auto.problem, auto.sizes, target):
        strategy = cm.Strategy(sequence.strategy.name)
        ranked = planner.candidates(strategy, auto.problem, auto.sizes, target, 3 * count)
        # Of the others, the first few and then a sample, since the model may be wrong about any.
        ranked = ranked[: count // 2] + ranked[count // 2 :: 5]
        found += [each.strategy for each in ranked if each.cost <= 2 * auto.design.cost]
    return list(dict.fromkeys(found))


def compile_one(target: cm.Target, job: tuple[Case, cm.Strategy]) -> None:
    for each in job[0].plan(target, job[1]).specializations:
        Origin(functools.partial(each.trace, target), each.key.on_disk(target)).image(
            codegen.generate, nvrtc.identity()
        )


def _weights(torch: Any, case: Case) -> list[Any]:
    """Plain rounding cannot make every scheme, and only the bytes matter here, so each plane is filled at random."""
    if case.scheme == "bf16":
        first = cm.asarray(torch.randn(case.n, case.k, device="cuda", dtype=torch.bfloat16))
        kind, tensor = cm.Array, first._tensor
    else:
        spec = cm.Spec((case.n, case.k), case.scheme)._tensor
        kind, tensor = cm.QuantArray, spec._replace(encoding=orders.prepared(spec.encoding, cm.device("cuda").target))

    def filled(plane: Any) -> Any:
        if plane.dtype.is_float and plane.dtype.bits > 8:
            data = torch.randn(plane.shape, device="cuda").to(getattr(torch, plane.dtype.name))
        else:  # with no bit 3, which keeps fp8's NaN out
            data = torch.randint(256, plane.shape, device="cuda", dtype=torch.uint8) & 0xF7
        return cm.asarray(data)._tensor._replace(dtype=plane.dtype)

    copies = [kind(with_planes(tensor, filled), cm.device("cuda"))]
    count = min(24, max(2, _ROTATED_BYTES // sum(each.size * each.dtype.itemsize for each in planes_of(tensor))))
    return copies + [kind(with_planes(tensor, filled), cm.device("cuda")) for _ in range(count - 1)]


def _time(torch: Any, case: Case, strategies: list[cm.Strategy], weights: list[Any]) -> list[float]:
    """In seconds: cuBLAS's if the weights are dense, and then each strategy's."""
    device, stream = cm.device("cuda"), torch.cuda.current_stream().cuda_stream
    x, out = (torch.randn(case.m, each, device="cuda", dtype=torch.bfloat16) for each in case.sides)
    count = 3 if case.m * case.n * case.k > 2e10 else len(weights) * max(1, 12 // len(weights))
    weights = [case.oriented(each) for each in itertools.islice(itertools.cycle(weights), count)]
    sets = [Call(Arguments(x, each, None, 1, 1, None, (), out, None, None, "full", None)).operands for each in weights]
    turns = (
        [[functools.partial(torch.mm, x, torch.from_dlpack(each), out=out) for each in weights]]
        if case.scheme == "bf16"
        else []
    )
    for strategy in strategies:
        routine = case.plan(device.target, strategy).routine(sets[0], device)
        turns.append([functools.partial(routine.run, each.memories, stream) for each in sets])
    graphs = []
    for calls in turns:
        calls[0]()
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin()
        for call in calls:
            call()
        graphs[-1].capture_end()
    events = collections.defaultdict(list)
    for turn in range(1 + _ROUNDS):
        for graph in graphs[:: 1 if turn % 2 else -1]:
            events[graph].append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            events[graph][-1][0].record()
            graph.replay()
            events[graph][-1][1].record()
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in events[each][1:]) / 1000 / count for each in graphs
    ]


@app.command()
def measure(
    file: Path,
    weights: Annotated[str, typer.Option(help="dense, quantized or both.")] = "both",
    like: Annotated[str | None, typer.Option("--as", help="An architecture whose plans to time.")] = None,
    backward: Annotated[bool, typer.Option(help="Multiply by the weights' transpose.")] = False,
    layers: int = 16,
    count: Annotated[int, typer.Option(help="Designs to time for each shape.")] = 12,
    seed: int = 0,
) -> None:
    """Times the likeliest designs of many products."""
    with multiprocessing.get_context("fork").Pool() as pool:  # first, since a child cannot inherit CUDA
        import torch

        device = cm.device("cuda")
        if like:
            imitate(device, like)
        schemes = {"dense": ["bf16"], "quantized": [*SCHEMES], "both": ["bf16", *SCHEMES[:2], "bf16", *SCHEMES[2:]]}[
            weights
        ]
        cases, target = list(draw(schemes, layers, seed, backward)), device.target
        found = dict(zip(cases, pool.map(functools.partial(contenders, target, count), cases), strict=True))
        jobs = {(case.scheme, each): (case, each) for case, own in found.items() for each in own}
        pool.map(functools.partial(compile_one, target), jobs.values(), 1)
    timings = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _, group in itertools.groupby(cases, lambda case: case[:3]):
            copies = _weights(torch, (layer := list(group))[0])
            for case in layer:
                seconds = _time(torch, case, found[case], copies)
                peer = seconds.pop(0) if case.scheme == "bf16" else None
                strategies = [dataclasses.asdict(each) for each in found[case]]
                timings.append({"case": case, "peer": peer, "strategies": strategies, "seconds": seconds})
    card = {"name": target.name, "as": like, "processors": target.processors, "rates": target._rates}
    file.write_text(json.dumps({"description": device.description, "card": card, "timings": timings}))


class Sample(NamedTuple):
    case: Case
    # For each design, what gives its cost.
    models: list[Any]
    seconds: list[float]


def _samples(file: Path) -> Iterator[Sample]:
    stored = json.loads(file.read_text())
    card = stored["card"]
    target = cm.target(card["name"]).replace(processors=card["processors"], _rates=Rates(*card["rates"]))
    target = nvidia.imitation(target, card["as"]) if card["as"] else target
    for timing in stored["timings"]:
        case, models, seconds = Case(*timing["case"]), [], []
        auto = case.plan(target)
        for options, took in zip(timing["strategies"], timing["seconds"], strict=True):
            with contextlib.suppress(cm.CoopmatError):
                if (strategy := cm.Strategy(**options)).loop != "matvec":  # which is chosen by rule
                    model = planner.cost_model(strategy, auto.problem, auto.sizes, target)
                    model(FITTED)
                    models, seconds = [*models, model], [*seconds, took]
        if models:
            yield Sample(case, models, seconds)


def _regret(samples: list[Sample], costs: Costs) -> str:
    """How fast the cheapest design is, beside the fastest."""
    shares = [min(each.seconds) / each.seconds[np.argmin([model(costs) for model in each.models])] for each in samples]
    return f"{statistics.geometric_mean(shares):.3f} of the fastest design, and at least {min(shares):.2f}"


@app.command()
def fit(
    files: list[Path], only: Annotated[str, typer.Option(help="Move only the costs whose names start so.")] = ""
) -> None:
    """Prints the costs that best tell each product's designs apart. One product in six is held out, to check them."""
    from scipy.optimize import least_squares

    samples = [sample for file in files for sample in _samples(file)]
    held_out, used = samples[::6], [each for number, each in enumerate(samples) if number % 6]

    models = [model for each in used for model in each.models][::7]
    doubled = {name: FITTED._replace(**{name: 2 * value}) for name, value in FITTED._asdict().items()}
    names = [name for name, costs in doubled.items() if any(model(costs) != model(FITTED) for model in models)]
    names = [name for name in names if name != "unusual" and name.startswith(only)]

    def moved(steps: Any) -> Costs:
        return FITTED._replace(
            **{name: getattr(FITTED, name) * np.exp(step) for name, step in zip(names, steps, strict=True)}
        )

    def residuals(steps: Any) -> Any:
        # A cost that little shows stays near where it is.
        costs, found = moved(steps)._replace(unusual=1), [0.15 * steps]
        for each in used:
            errors = np.log([model(costs) for model in each.models]) - np.log(np.multiply(each.seconds, _CLOCK))
            # It is the order of a product's fastest designs that matters.
            weights = (min(each.seconds) / np.array(each.seconds)) ** 2
            found.append(weights * (errors - 0.85 * np.average(errors, weights=weights)))
        return np.concatenate(found)

    steps = least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.03, max_nfev=12).x
    costs = Costs(*(float(f"{each:.3g}") for each in moved(steps)))
    for name, value in costs._asdict().items():
        print(f"{name}: float = {value:g}")
    for label, chosen in (("fitted", used), ("held out", held_out)):
        print(f"# {len(chosen)} products {label}: {_regret(chosen, costs)}; before, {_regret(chosen, FITTED)}")


if __name__ == "__main__":
    app()
