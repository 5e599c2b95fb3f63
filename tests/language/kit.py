"""What the front end's tests share."""

import contextlib
import importlib.util
import inspect
import linecache
import textwrap

import numpy as np
import pytest

import coopmat as cm

INPUTS = np.arange(-3, 9, dtype=np.int32)


@cm.kernel
def _apply(function, inputs: cm.View, out: cm.View):
    i = cm.local_id(0)
    out[i] = function(inputs[i])


def run(function, device="sim:sm_90a", dtype=np.int32):
    """`function` of each of `INPUTS`, computed by a kernel."""
    out = np.zeros(len(INPUTS), dtype)
    _apply.launch(function, INPUTS, out, grid=1, workgroup=len(INPUTS), device=device)
    return out.tolist()


def agrees_with_python(function):
    assert run(function) == [function(x) for x in INPUTS.tolist()]


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + number for number, text in enumerate(lines) if text.rstrip().endswith("# here")]
    return line


@contextlib.contextmanager
def refused(message, function, kind=cm.CompileError):
    """Expects an error that points at the line of `function` that ends in `# here`."""
    with pytest.raises(kind, match=message) as caught:
        yield
    file, line = inspect.getsourcefile(function), marked_line(function)
    assert caught.value.location == (file, line)
    assert f"{file}:{line}" in str(caught.value) and linecache.getline(file, line).strip() in str(caught.value)


def load_module(path, text):
    """Writes a module and runs it, with no cached bytecode."""
    path.write_text("import coopmat as cm\n" + textwrap.dedent(text), encoding="utf-8")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), vars(module))
    return module
