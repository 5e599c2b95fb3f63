"""A missing barrier that hardware usually forgives. The simulator names both lines, with no GPU."""

import numpy as np

import coopmat as cm


@cm.kernel
def reverse_rows(data: cm.View, careful: cm.Const[bool]) -> None:
    thread, tile = cm.local_id(0), cm.shared(cm.workgroup_size(), data.dtype)
    for row in range(data.shape[0]):
        tile[thread] = data[row, thread]
        cm.barrier()
        data[row, thread] = tile[cm.workgroup_size() - 1 - thread]
        if careful:  # without it, one thread may refill the tile while another still reads it
            cm.barrier()


original = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)
try:
    reverse_rows.launch(original.copy(), careful=False, grid=1, workgroup=64, device="sim:sm_80")
except cm.SimulationError as error:
    print(error)
else:
    raise AssertionError("the race was missed")

data = original.copy()
reverse_rows.launch(data, careful=True, grid=1, workgroup=64, device="sim:sm_80")
np.testing.assert_array_equal(data, original[:, ::-1])
print("With the second barrier it runs clean.")
