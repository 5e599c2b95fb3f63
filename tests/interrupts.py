"""Interrupts a device's work many times, and checks after each that it still gives right answers.

Run as a script, with a device's name and a count, since a failure may well end the process.
"""

import dis
import faulthandler
import gc
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import coopmat as cm
from coopmat.lang.context import active

_STATEFUL = "coopmat.runtime", "coopmat.worker", "coopmat.cache", "coopmat.launch.recordings"
_CALLS = {dis.opmap[name] for name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") if name in dis.opmap}
# What may follow a call within its own statement, and so under the same handlers as a signal would find.
_USES = {code for name, code in dis.opmap.items() if name.startswith(("POP_TOP", "POP_JUMP", "STORE_", "UNPACK_"))}


@cm.kernel
def count_up(counts: cm.View, step: cm.Const[int]):
    counts[cm.workgroup_id()] += step


def at_step(work, number):
    """Raises where Python would next look for a signal: as a function starts, or after a call. Gives the steps taken.

    Only the runtime's own calls are counted, since the rest has no state in common with a driver.
    """
    steps, last = 0, {}

    def step():
        nonlocal steps
        steps += 1
        if steps == number:
            raise KeyboardInterrupt

    def follow(frame, event, _):
        if event == "opcode":
            previous, last[id(frame)] = last.get(id(frame)), frame.f_code.co_code[frame.f_lasti]
            if previous in _CALLS and last[id(frame)] in _USES:
                step()
        return follow

    def enter(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith(_STATEFUL):
            step()
            frame.f_trace_opcodes, frame.f_trace_lines = True, False
            last.pop(id(frame), None)
            return follow

    try:
        sys.settrace(enter)
        work()
    finally:
        sys.settrace(None)
    return steps


def after_seconds(work, seconds):
    """A real signal, wherever it may land."""
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
        work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def torment(device, count, folder):
    generator, numbers = random.Random(0), np.random.default_rng(0)
    left, right = (numbers.integers(-3, 4, shape).astype("f4") for shape in ((33, 40), (40, 24)))
    long = numbers.integers(0, 100, 40_000).astype("i4")
    a, b, counts = (
        cm.asarray(left, device=device),
        cm.asarray(right, device=device),
        cm.zeros(8, cm.int32, device=device),
    )
    started = finished = compiled = 0

    def launch():
        nonlocal started, finished
        for _ in range(3):
            started += 1
            count_up.launch(counts, 1, grid=8, workgroup=1)
            finished += 1

    def compile_another():
        nonlocal compiled
        compiled += 1
        out = np.zeros(2, "i4")
        count_up.launch(out, compiled, grid=2, workgroup=1, device=device)
        assert (out == compiled).all()

    def record():
        with cm.record(device) as step:
            result = cm.matmul(a, b)
        step.replay()
        assert (result.numpy() == left @ right).all()

    def check():
        """No launch that returned is lost, and none has run twice."""
        nonlocal started, finished
        assert active.get(None) is None
        found = counts.numpy()
        assert finished <= found[0] <= started and (found == found[0]).all(), (finished, found, started)
        started = finished = int(found[0])
        assert (cm.matmul(a, b).numpy() == left @ right).all()
        assert (cm.asarray(long, device=device).numpy() == long).all()
        assert (cm.load(folder / "saved.safetensors", device="cpu")["a"].numpy() == left).all()

    timed = cm.matmul(a, b)
    works = [
        launch,
        compile_another,
        record,
        lambda: [cm.matmul(a, b) for _ in range(3)],
        lambda: cm.matmul(left, right, device=device),
        lambda: cm.asarray(long, device=device).numpy(),
        lambda: device._time(lambda stream: cm.matmul(a, b, out=timed)),  # a timer may run its work many times
        lambda: cm.save(folder / "saved.safetensors", {"a": a}),
    ]
    sizes = {}
    for work in works * 2:
        start = time.perf_counter()
        work()
        sizes[work] = time.perf_counter() - start, at_step(work, 0)
    # A notebook keeps the last traceback, and so every frame in it.
    tracebacks = []
    while len(tracebacks) < count:
        seconds, steps = sizes[work := generator.choice(works)]
        try:
            if len(tracebacks) % 2:
                after_seconds(work, generator.uniform(0, seconds))
            else:
                at_step(work, generator.randint(1, max(steps, 1)))
        except KeyboardInterrupt as interrupt:
            tracebacks.append(interrupt)
            check()
    other = threading.Thread(target=lambda: (compile_another(), launch(), check(), tracebacks.clear()), daemon=True)
    other.start()
    other.join(60)
    assert not tracebacks, "another thread cannot use the device"
    gc.collect()
    compile_another()
    check()
    assert [each.name for each in folder.iterdir()] == ["saved.safetensors"]


if __name__ == "__main__":
    faulthandler.enable()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or sys.__unraisablehook__(lost)
    with tempfile.TemporaryDirectory() as name:
        torment(cm.device(sys.argv[1]), int(sys.argv[2]), Path(name))
    print("usable")
