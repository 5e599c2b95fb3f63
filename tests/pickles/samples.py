"""The objects in `version_1.zip`. The first release wrote it, by `python -m pickles.samples` in `tests`."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
from quantized import random_quantized

import coopmat as cm

A = (np.arange(40 * 256).reshape(40, 256) % 7 - 2).astype("f2")
B = (np.arange(256 * 48).reshape(256, 48) % 5 - 1).astype("f2")
BIAS = np.arange(48, dtype="f2")
SCHEMES = "q4_0", "q8_0", "q4_k", "q6_k", "mxfp4", "nvfp4", "q4s,block=32", "q8s"
TARGETS = "sm_90a", "sm_80", "vulkan", "webgpu", "gfx1100", "apple7", "avx2"


def scale(x: cm.View, factor: cm.Const[int]):
    x[cm.global_id()] *= factor


def busy(a: cm.View, b: cm.View, out: cm.View):
    mma = cm.current_target().find_mma("f16", acc="f32")
    cm.mul_add(mma.a.load(a), mma.b.load(b), mma.acc.fill(0)).store(out)
    for number in range(a.shape[0]):
        cm.atomic_add(out, (0, 0), cm.exp(a[number, 0].astype("f32")))


def weights(scheme):
    return random_quantized((16, 256), scheme)[0]


def plans():
    """By name: the operands, and the other arguments."""
    found = {
        "dense": ((A, B), {"device": "cpu"}),
        "addend": ((A, B, BIAS), {"device": "cpu", "alpha": 0.5, "beta": 2, "out_dtype": "f32"}),
        "quantized": ((A, weights("q4_0").mT), {"device": "cpu"}),
        "split": ((A, B), {"device": "sim:sm_80", "strategy": cm.Strategy("multistage", splits=2)}),
        "repacked": ((A[:, ::2], B[::2]), {"device": "sim:sm_90a", "strategy": "specialized/tma/wgmma"}),
        "quantized for sm_90a": ((A, weights("q4_0").mT), {"target": "sm_90a"}),
        "matvec for sm_90a": ((A[:1], weights("q8_0").mT), {"target": "sm_90a"}),
    }
    return found | {f"for {name}": ((A, B), {"target": name}) for name in TARGETS}


def make():
    found = {f"plan {name}": cm.plan(*operands, **options) for name, (operands, options) in plans().items()}
    found |= {f"weights {name}": (each := weights(name), each.numpy()[:2]) for name in SCHEMES}
    for name in ("sm_80", "vulkan", "gfx942"):
        compiled = cm.kernel(busy).compile(A, B, B.astype("f4"), target=name)
        found[f"compiled {name}"] = compiled, compiled.source, compiled.metadata
    return found | {
        "names": {name: getattr(cm, name) for name in set(cm.__all__) - {"erf", "gelu", "sigmoid", "silu"}},
        "kernel": cm.kernel(scale),
        "strategy": cm.Strategy("multistage/async_strided/mma", block=(64, 64, 32), stages=3),
        "targets": [cm.target(name) for name in ("sm_80", "vulkan", "gfx1100", "apple7")],
        "fragment type": cm.target("sm_80").find_mma("f16").acc,
        "spec": cm.Spec((3, 4), "bf16").mT,
        "array": cm.asarray(A[:3], device="cpu"),
        "blocks": cm.prepare(B, device="cpu", layout="block4x4"),
        "parts": weights("q8s").parts(),
    }


if __name__ == "__main__":
    from pickles import samples  # so that the pickles name this module, and not `__main__`

    with zipfile.ZipFile(Path(__file__).with_name("version_1.zip"), "w", zipfile.ZIP_LZMA) as archive:
        for name, item in samples.make().items():
            archive.writestr(name, pickle.dumps(item))
