"""The functions and classes that users call from the host."""
