"""The library's kernels, each written in the kernel language, with its heuristics beside it."""
