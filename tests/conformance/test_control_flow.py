"""Branches and loops that diverge between threads. Python runs the same functions for the answers."""

import numpy as np
import pytest
from conformance.harness import check, check_cases, output

import coopmat as cm


def branches(x, y):
    if x < 0:
        result = -x
    elif x < y and y % 3 != 0:
        result = 100 + y
    elif not (x == 5 or y > 6):
        result = 7
    else:
        result = x * y
    return result + (1000 if -2 <= x < y <= 8 else 0) + (x or 9) + (x and y)


def ranges(x, y):
    total = 0
    for i in range(x):
        total += i
    for i in range(x, y, 3):
        total = total * 3 + i
    for i in range(y, x, -2):
        total = total * 2 - i
    for i in range(x, y, 2 if y % 2 else -5):
        total += i * i
    return total


def ranges_at_the_limit(x, y):
    count = 0
    for _ in range(2**31 - 20 + x, 2**31 - 20 + y, 16):
        count += 1
    for _ in range(x * 2**27, y * 2**27, 2**29):
        count += 100
    return count


def collatz(x, y):
    number, steps = abs(x) + 1, 0
    while number != 1:
        number = number // 2 if number % 2 == 0 else 3 * number + 1
        steps += 1
    return steps


def breaks_and_continues(x, y):
    total = 0
    for i in range(7):
        if i == x:
            continue
        j = 0
        while True:
            j += 1
            if j % 2:
                continue
            if j > y - i:
                break
            total += j
        if total > 25:
            break
        total += i
    return total


def returns_from_nested_loops(x, y):
    for i in range(1, 5):
        for j in range(i, 5):
            if i * j == x:
                return 10 * i + j
            if i + j == y:
                return -i
    return 0


def unrolled(x, y):
    total = 0
    for weight in (3, 5, 7, 11):
        if weight == y:
            continue
        if weight > x + 6:
            break
        total += weight * x
    return total


def swaps(x, y):
    pair, items = (x, y), [1, x, 2]
    for i in range(abs(y)):
        pair = (pair[1], pair[0] + i)
        if i % 2:
            items[0], items[2] = items[2], items[0] + pair[0]
    return pair[0] * 7 + pair[1] + items[0] * 31 - items[2]


def helpers(x, y):
    return sum(returns_from_nested_loops(x + i, y) for i in (0, 1)) if x > 0 else collatz(y, x)


@pytest.mark.parametrize(
    "functions",
    [
        (branches, unrolled),
        (ranges, ranges_at_the_limit, swaps),
        (collatz, breaks_and_continues),
        (returns_from_nested_loops, helpers),
    ],
    ids=lambda functions: functions[0].__name__,
)
def test_each_thread_follows_its_own_path(device, functions):
    x, y = (each.ravel().astype(np.int32) for each in np.meshgrid(np.arange(-4, 12), [-9, -1, 0, 3, 4, 7, 8, 11]))
    cases = {each.__name__: (each, np.int32(list(map(each, x.tolist(), y.tolist())))) for each in functions}
    check_cases(device, cases, x, y)


def carried_types(x):
    pair, odd, half = cm.vector([x, 1]), False, cm.cast(0, cm.float16)
    for i in range(x):
        pair = pair[::-1] + i
        odd = not odd
        half += 0.5
    return cm.where(odd, pair[0], pair[1]) + half


def test_variables_hold_vectors_bools_and_narrow_floats(device):
    expected = []
    for x in range(20):
        pair = np.array([x, 1])
        for i in range(x):
            pair = pair[::-1] + i
        expected.append(pair[1 - x % 2] + x / 2)
    check_cases(device, {"carried": (carried_types, np.float32(expected))}, np.arange(20, dtype=np.int32))


@cm.kernel
def leave_early(out: cm.View, limit):
    i = cm.global_id(0)
    if i >= limit:
        return
    with cm.loop(0, 3) as j, cm.when((i + j) % 2 == 0):
        out[i, j] = i - j
    if i % 3 == 0:
        return
    out[i, 3] = -1


def test_a_kernel_returns_early_and_uses_the_forms_that_need_no_source(device):
    out, expected = output(device, (37, 4), cm.float32), np.full((37, 4), np.nan)
    leave_early.launch(out.array, 37, grid=2, workgroup=32)
    i, j = np.indices((37, 3))
    expected[:, :3] = np.where((i + j) % 2 == 0, i - j, np.nan)
    expected[np.arange(37) % 3 != 0, 3] = -1
    check(out.result(), expected)
