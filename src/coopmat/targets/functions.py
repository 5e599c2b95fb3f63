"""The float functions that each language brings with it. The kernel language spells out the others."""

_COMMON = ("fast_exp2", "fast_log2", "fast_reciprocal", "fast_rsqrt")

# The f32 estimates that are one instruction, and take infinities. A CPU has none, and WGSL's and Metal's plain
# functions are the hardware's already.
ESTIMATES: dict[str, frozenset[str]] = {
    "cuda": frozenset({*_COMMON, "fast_sqrt", "fast_tanh"}),
    "hip": frozenset({*_COMMON, "fast_sqrt"}),
    "spirv": frozenset({*_COMMON, "fast_sqrt"}),
}
