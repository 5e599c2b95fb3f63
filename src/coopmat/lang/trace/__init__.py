"""The tracer: runs a Python function, and captures its control flow and the state that this changes."""
