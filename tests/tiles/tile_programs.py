"""A seeded generator of tile kernels. Each is source text, which NumPy runs too, through a model of the tile layer.

The data are small integers and powers of two, so every order of summing gives the same bits and results must be equal.
"""

import importlib.util
import random
import types
from typing import NamedTuple

import numpy as np
from products import Framed

import coopmat as cm

# ---- What the manual says that each name means


class ModelTile(np.ndarray):
    @staticmethod
    def full(shape, value):
        return np.full(shape, value, np.float32).view(ModelTile)

    def sum(self, axis):
        return np.asarray(self).sum(axis, keepdims=True).view(ModelTile)

    def max(self, axis):
        return np.asarray(self).max(axis, keepdims=True).view(ModelTile)

    def min(self, axis):
        return np.asarray(self).min(axis, keepdims=True).view(ModelTile)

    def astype(self, dtype):
        return np.asarray(self).astype(dtype.numpy).astype(np.float32).view(ModelTile)

    def indices(self):
        return np.indices(self.shape).astype(np.float32).view(ModelTile)

    def read(self):
        return self


class ModelView:
    def __init__(self, array, rows=None):
        self.array, self.rows = array, np.arange(len(array)) if rows is None else rows
        self.shape = (len(self.rows), *array.shape[1:])

    def __getitem__(self, key):
        return ModelView(self.array[key])

    def take(self, rows):
        return ModelView(self.array, rows.array)

    @property
    def mT(self):
        return ModelView(self.array.T)

    def block(self, corner, shape):
        return ModelBlock(self, corner, shape)


class ModelBlock:
    def __init__(self, view, corner, shape):
        self.view, self.shape = view, shape
        rows, columns = (np.arange(start, start + size) for start, size in zip(corner, shape, strict=True))
        listed = np.append(view.rows, -1)[np.where((rows >= 0) & (rows < len(view.rows)), rows, -1)]
        real = (listed >= 0) & (listed < len(view.array)), (columns >= 0) & (columns < view.shape[1])
        self.inside, self.places = np.ix_(*real), np.ix_(listed[real[0]], columns[real[1]])

    def read(self, fill=0):
        tile = np.full(self.shape, fill, np.float32)
        tile[self.inside] = self.view.array[self.places]
        return tile.view(ModelTile)

    @property
    def mT(self):
        return self.read().mT

    def write(self, tile):
        self.view.array[self.places] = np.broadcast_to(tile, self.shape)[self.inside]


def model_dot(a, b, acc=0):
    return (np.asarray(a.read()) @ np.asarray(b.read()) + acc).view(ModelTile)


MODEL = types.SimpleNamespace(
    Tile=ModelTile,
    float16=cm.float16,
    float32=cm.float32,
    dot=model_dot,
    maximum=np.maximum,
    minimum=np.minimum,
    where=lambda *operands: np.where(*operands).view(ModelTile),
    blocks=lambda shape, block: [(m, n) for m in range(0, shape[0], block[0]) for n in range(0, shape[1], block[1])],
    pipeline=lambda steps, fetch, stages=None: [(step, *(each.read() for each in fetch(step))) for step in steps],
)

# ---- Programs


class Array(NamedTuple):
    shape: tuple
    dtype: str = "f16"
    # How it lies: by columns, moved off its alignment, with its elements spread out, or quantized.
    by_columns: bool = False
    shift: int = 0
    step: int = 1
    scheme: str | None = None


class Program(NamedTuple):
    source: str
    arrays: dict
    options: dict


class Generator:
    def __init__(self, seed, sizes, depths):
        self.random = random.Random(seed)
        self.pick, self.sizes, self.depths, self.arrays = self.random.choice, sizes, depths, {}

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, name, shape, dtype="f16", *, plain=False):
        odd = not plain and self.chance(0.3)
        lie = self.chance(0.3), self.pick([1, 2, 4]) * odd, 2 if odd and self.chance(0.3) else 1
        self.arrays[name] = Array(shape, dtype, *lie)
        return name

    def operand(self, name, rows, depth, dtype, quantizes):
        """A view of [rows, depth], by one of the routes."""
        kind = self.pick(
            ["plain", "plain", "plain", "gathered", "sliced", "transposed"] + ["quantized"] * 2 * quantizes
        )
        if kind == "gathered":
            self.arrays[f"{name}_rows"] = Array((rows,), "indices")
            return f"{self.array(name, (rows + 3, depth), dtype)}.take({name}_rows)"
        if kind == "sliced":
            return f"{self.array(name, (rows + 20, depth + 24), dtype, plain=True)}[3:{rows + 3}, 8:{depth + 8}]"
        if kind == "transposed":
            return f"{self.array(name, (depth, rows), dtype)}.mT"
        if kind == "quantized" and depth:
            self.arrays[name] = Array(
                (rows, depth), scheme=self.pick(["q4s,block=32", "q8s,block=32", "q4s", "e4m3,block=32"])
            )
            return name
        return self.array(name, (rows, depth), dtype)

    def reshaping(self, name, rows, columns):
        """Statements that give the tile `name` other elements, which stay small."""
        half, other = (
            columns // 2,
            f"{self.array(f'extra{len(self.arrays)}', (self.m, self.n), self.pick(['f16', 'f32']))}",
        )
        return self.pick([
            [f"{name} = {name} - {name}.max(1)"],
            [f"{name} = {name} - {name}.min(0)"],
            [f"{name} = cm.maximum({name}, {name}.sum({self.pick([0, 1])}) / 64)"],
            [f"{name} = {name} + {other}.block((m, n), ({rows}, {columns})).read(fill={self.pick([0, 3])})"],
            [f"{name} = {name} * 0.5 + {other}.block((m, n), (1, {columns})).read()"],
            [f"{name} = {name} + {other}.block((m - 1, n + 2), ({rows}, 1)).read()"],
            [f"{name} = {name} + {other}.mT.block((n, m), ({columns}, {rows})).read().mT"],
            [f"rows, columns = {name}.indices()", f"{name} = cm.where(rows + m < 2 * columns, {name}, -1.0)"],
            [f"{name} = {name} + {name}[:, {half}:].max(1) - {name}[1:3, :].sum(0)"],
            [f"{name} = {name} + {name}.mT.max(0).mT"],
            ["if m > n:", f"    {name} = {name} * 2"],
        ])  # fmt: skip

    def program(self):
        bm, bn, bk = self.pick(self.sizes), self.pick(self.sizes), self.pick(self.depths)
        self.m, self.n = m, n = [self.pick([size, size - 3, size + 5, 2 * size]) for size in (bm, bn)]
        k = self.pick([0, bk, bk - 8, 2 * bk + 3, 3 * bk, 5 * bk])
        dtype = self.pick(["f16", "f16", "f16", "bf16", "f32", "i8"])
        quantizes = dtype in ("f16", "bf16") and k % 32 == 0
        x, w = self.operand("x", m, k, dtype, False), self.operand("w", n, k, dtype, quantizes)
        blocks, targets = [f"{x}.block((m, k), ({bm}, {bk}))", f"{w}.block((n, k), ({bn}, {bk}))"], ["a", "b"]
        before, body = [f"acc = cm.Tile.full(({bm}, {bn}), 0.0)"], ["acc = cm.dot(a, b.mT, acc)"]
        kind = self.pick(["plain", "plain", "gated", "chained", "scaled", "loose", "kept", "skipping", "reduced"])
        after = []
        if kind == "gated":
            blocks.append(f"{self.operand('g', n, k, dtype, quantizes)}.block((n, k), ({bn}, {bk}))")
            targets, after = [*targets, "c"], ["acc = cm.minimum(acc, gate)"]
            before.append(f"gate = cm.Tile.full(({bm}, {bn}), 1.0)")
            body.append("gate = cm.dot(a, c.mT, gate)")
        if kind == "chained":  # as attention is: a block that never changes, and a product of a product
            width = self.pick(self.depths[:2])
            before.append(f"q = {self.array('queries', (m, width))}.block((m, 0), ({bm}, {width}))")
            blocks = [f"{self.operand('keys', k or 1, width, 'f16', False)}.block((k, 0), ({bk}, {width}))", blocks[1]]
            self.arrays["w"] = self.arrays["w"]._replace(dtype="f16")
            body = [
                "s = cm.dot(q, a.mT)",
                "s = cm.minimum(cm.maximum(s - s.max(1), -2), 2).astype(cm.float16)",
                f"acc = cm.dot(s, b.mT, {self.pick(['acc', 'acc * 0.5'])})",
            ]
        if kind == "scaled":
            blocks.append(f"{self.array('scales', (m, 6), 'f32')}.block((m, k // {bk}), ({bm}, 1))")
            targets, body = [*targets, "c"], ["acc = acc + cm.dot(a, b.mT) * c.read()"]
        if kind == "kept":  # an accumulator is still wanted after a product has added to it
            before.append(f"last = cm.Tile.full(({bm}, {bn}), 0.0)")
            body, after = ["last, acc = acc, cm.dot(a, b.mT, acc)"], ["acc = acc + 2 * last"]
        if kind == "skipping":
            body = [f"if k == {bk}:", f"    {self.pick(['continue', 'break', 'acc = acc * 2'])}", *body]
        if kind == "reduced":
            before.append(f"total = cm.Tile.full(({bm}, 1), 0.0)")
            body, after = [*body, "total = total + a.read().astype(cm.float32).sum(1)"], ["acc = acc - total"]
        steps = self.pick([f"range(0, depth, {bk})"] * 3 + [f"range((depth - 1) // {bk} * {bk}, -1, -{bk})"])
        loop = f"for k, {', '.join(targets)} in cm.pipeline({steps}, lambda k: ({', '.join(blocks)})"
        loop += f"{self.pick(['', '', '', ', stages=1', ', stages=2'])}):"
        if kind == "loose":
            loop, body = f"for k in {steps}:", [f"acc = cm.dot({blocks[0]}, {blocks[1]}.mT, acc)"]
        for _ in range(self.pick([0, 1, 2])):
            after += self.reshaping("acc", bm, bn)
        out = self.array("out", (m, n), self.pick(["f32", "f32", "f16"]))
        if self.chance(0.2):
            self.arrays["out_rows"], out = Array((m,), "permutation"), "out.take(out_rows)"
        lines = [
            *before,
            loop,
            *(f"    {line}" for line in body),
            *after,
            f"{out}.block((m, n), ({bm}, {bn})).write(acc)",
        ]
        head = [
            f"def generated(cm, depth, {', '.join(self.arrays)}):",
            f"    for m, n in cm.blocks(out.shape, ({bm}, {bn})):",
        ]
        options = {"depth": k, "grid": self.pick([1, 2, 3, (2, 2), "resident"])}
        return Program("\n".join([*head, *(f"        {line}" for line in lines), ""]), self.arrays, options)


def generate(seed, target):
    """With blocks that fit the target."""
    if target.has(cm.Feature.WGMMA):
        return Generator(seed, [16, 48, 64, 64, 128], [16, 32, 64, 128]).program()
    roomy = target.max_shared_bytes >= 65536 and not target.software
    return Generator(seed, [16, 24, 32, 48, 64] if roomy else [8, 16, 24, 32], [16, 32]).program()


def _data(array, generator, is_wide):
    if array.dtype == "indices":  # a few are out of range
        return generator.integers(-1, array.shape[0] + 5, array.shape).astype(np.int32)
    if array.dtype == "permutation":
        return generator.permutation(array.shape[0] + 1)[1:].astype(np.int64 if is_wide else np.int32)
    return generator.integers(-2, 4, array.shape).astype(np.float32)


def check(program, device, folder, seed=0):
    path = folder / f"generated_{seed}.py"
    path.write_text(program.source)
    specification = importlib.util.spec_from_file_location(path.stem, path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    generator, ours, theirs, frames = np.random.default_rng(seed), {}, {}, {}
    for name, array in program.arrays.items():
        data = _data(array, generator, device.target.holds(cm.int64))
        if array.scheme:
            ours[name] = cm.asarray(cm.QuantArray.from_parts(data, _scales(array), array.scheme), device=device)
            data = np.asarray(cm.dequantize(ours[name]))
        elif data.ndim == 1:
            ours[name] = cm.asarray(data, device=device)
        else:
            data = data.astype(cm.dtypes.as_dtype(array.dtype).numpy)
            frames[name] = Framed(device, data, by_columns=array.by_columns, shift=array.shift, step=array.step)
            ours[name] = frames[name].array
        theirs[name] = ModelView(data.copy())
    options = dict(program.options)
    module.generated(MODEL, depth := options.pop("depth"), **theirs)
    cm.kernel(module.generated).launch(cm, depth, **ours, **options, device=device)
    np.testing.assert_array_equal(frames["out"].read(), theirs["out"].array, err_msg=program.source)


def _scales(array):
    if "block" not in array.scheme:
        return 0.5
    return 2.0 ** (np.indices((array.shape[0], array.shape[1] // 32)).sum(0) % 3 - 1).astype(np.float32)
