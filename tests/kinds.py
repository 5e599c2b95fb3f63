"""Each framework's arrays on each of its devices, made from NumPy's and read back."""

import os

import numpy as np
import pytest
from support import open_device

# Or else JAX takes most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

KINDS = ["numpy:cpu", "torch:cpu", "jax:cpu", "torch:cuda", "cupy:cuda", "jax:cuda"]


class Kind:
    def __init__(self, name):
        self.name, _, self.where = name.partition(":")
        self.device = open_device(self.where)
        self.module = pytest.importorskip(self.name)

    def make(self, data):
        if self.name == "torch":
            dtype = getattr(self.module, data.dtype.name)
            return self.module.from_numpy(data.copy().view(f"i{data.itemsize}")).view(dtype).to(self.where)
        if self.name == "jax":
            return self.module.device_put(data, self.module.devices(self.where)[0])
        return self.module.array(data)

    def read(self, array):
        """As NumPy's, once it is known to be of this kind and on this device."""
        model = self.make(np.zeros(1, "f4"))
        assert (type(array), array.device) == (type(model), model.device)
        if self.name == "torch":
            raw = array.cpu().view(getattr(self.module, f"int{8 * array.itemsize}"))
            return raw.numpy().view(str(array.dtype).removeprefix("torch."))
        return array.get() if self.name == "cupy" else np.asarray(array)
