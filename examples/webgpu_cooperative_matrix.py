"""C = A @ B + C at 64×64×64: list a device's matrix configurations, choose one, multiply, add, and check.

    python examples/webgpu_cooperative_matrix.py [--device webgpu] [--export FOLDER]

The `wgpu` package cannot switch cooperative matrices on, so a "webgpu" device lists only emulated ones.
`--export` writes the same kernel in the dialects that reach the hardware: wgpu's, for Rust, and Dawn's.
"""

import argparse
from pathlib import Path

import numpy as np

import coopmat as cm

SIZE = 64
# A tile's size and its type, best first: what NVIDIA and AMD have, then what Apple has.
PREFERRED = ((16, cm.float16), (8, cm.float32))


@cm.kernel
def multiply_add(a: cm.View, b: cm.View, c: cm.View, mma: cm.MmaConfig) -> None:
    row, column = cm.workgroup_id(0) * mma.m, cm.workgroup_id(1) * mma.n
    total = mma.acc.load(c, row, column)
    for k in range(0, a.shape[1], mma.k):
        total = cm.mul_add(mma.a.load(a, row, k), mma.b.load(b, k, column), total)
    total.store(c, row, column)


def preferred(target):
    return [target.find_mma(dtype, acc=dtype, shape=(size, size, size)) for size, dtype in PREFERRED]


def choose(target):
    """A preferred shape in hardware, or else any for f16. Emulation gains nothing from f16, so it takes f32."""
    candidates = [*preferred(target), *(mma for mma in target.mma if mma.a_dtype is cm.float16)]
    return next((mma for mma in candidates if not mma.emulated), preferred(target)[-1])


def operands(mma):
    """Not symmetric, so that a transposed load would show."""
    generator = np.random.default_rng(0)
    dtypes = mma.a_dtype, mma.b_dtype, mma.acc_dtype
    return [generator.uniform(-1, 1, (SIZE, SIZE)).astype(dtype.numpy) for dtype in dtypes]


def run(device, mma):
    """The result, and its worst error as a share of what rounding could explain."""
    a, b, c = operands(mma)
    exact_a, exact_b, exact_c = (each.astype(np.float64) for each in (a, b, c))
    multiply_add.launch(a, b, c, mma, grid=(SIZE // mma.m, SIZE // mma.n), device=device)
    bound = (SIZE + 1) * mma.acc_dtype.epsilon * (abs(exact_a) @ abs(exact_b) + abs(exact_c))
    return c, np.max(abs(c - (exact_a @ exact_b + exact_c)) / bound)


def export(folder):
    for target in map(cm.target, ("webgpu-wgpu", "webgpu-dawn")):
        for mma in preferred(target):
            compiled = multiply_add.compile(*operands(mma), mma, target=target)
            print("Wrote", compiled.export(folder / f"{target.name}-{mma.m}x{mma.n}-{mma.a_dtype}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="webgpu")
    parser.add_argument("--export", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.export:
        export(options.export)
        return
    device = cm.device(options.device)
    print(f"{device.description} has:", *device.target.mma, sep="\n  ")
    mma = choose(device.target)
    result, error = run(device, mma)
    print(f"Chose {mma}. The result's corner:\n{result[:4, :4]}")
    if not error <= 1:
        raise SystemExit(f"Wrong: the error is {error:.3g} times its bound.")
    print(f"Right: the error is {error:.2g} of its bound.")


if __name__ == "__main__":
    main()
