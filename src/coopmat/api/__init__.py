"""The functions and classes that users call from the host."""

# These give the array classes some of their methods, which an unpickled array needs too.
from coopmat.api import creation, products, quantizing  # noqa: F401
