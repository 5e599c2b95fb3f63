"""Quantized arrays: what their numbers mean, how they lie in memory, and how a kernel reads them."""
