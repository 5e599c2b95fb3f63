"""Kernels for a matrix `a` and a few vectors `b`. Memory is the limit, so each reads the matrix once."""
