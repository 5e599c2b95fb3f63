"""Finds all the Python state that a call can read, without running it.

`uses` says what each function's bytecode does with its names. `scopes` and `lookups` resolve those against the objects
that they stand for now, and follow them into the functions that they are passed to. An object that is used in any other
way is read whole by `search`, with all that it refers to. So whatever the code gets hold of was either read here, or
came out of something that was.

Each observation goes on a `Tape`, which can repeat them for a later call far faster than they were found.
"""
