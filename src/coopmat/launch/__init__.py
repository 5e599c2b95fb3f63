"""From a function and its arguments to a running program: one path and one key, for users' kernels and ours."""
