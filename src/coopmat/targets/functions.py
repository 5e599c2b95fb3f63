"""The f32 functions that each language brings with it."""

_COMMON = ("fast_exp2", "fast_log2", "fast_reciprocal", "fast_rsqrt", "fast_sqrt")
_EXPONENTIALS = ("exp", "exp2", "log", "log2")

# The estimates that are one instruction, and take infinities. A CPU has none, and WGSL's and Metal's plain functions
# are the hardware's already.
ESTIMATES: dict[str, frozenset[str]] = {
    "cuda": frozenset({*_COMMON, "fast_tanh"}),
    "hip": frozenset(_COMMON),
    "spirv": frozenset(_COMMON),
}

# The functions that a language lacks, or has in a form that will not do. The kernel language spells these out.
LACKING: dict[str, frozenset[str]] = {
    # clang leaves them to ROCm's library, or builds them from instructions that are too rough.
    "hip": frozenset({"sin", "cos", "tanh", "power"}),
    # They are calls, and a loop with a call in it does not vectorize.
    "llvm": frozenset({*_EXPONENTIALS, "tanh"}),
    # Vulkan leaves them undefined for zeros, negative numbers and infinities, bounds `log` and `sin` only in absolute
    # terms and on a short range, and lets `tanh` overflow.
    "spirv": frozenset({*_EXPONENTIALS, "sin", "cos", "tanh", "power"}),
    # Its `tanh` overflows far from zero and cancels near it, and its `pow` has none of C's special cases.
    "wgsl": frozenset({"tanh", "power"}),
}
