"""A gated MLP with 4-bit weights, split between processes: one to a GPU, or all on the CPU.

torchrun --standalone --nproc-per-node 2 examples/pytorch/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

import coopmat.torch as cmt


class Mlp(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


where = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if where == "cuda" else "gloo")
mesh = dist.init_device_mesh(where, (dist.get_world_size(),))

torch.manual_seed(0)
model = cmt.convert(Mlp(512, 1024 * mesh.size()), "q4_0").to(where)
x = torch.randn(8, 512).to(where)

with torch.no_grad():
    alone = model(x)
    # Each rank makes its own part of the hidden layer and multiplies that, so one all-reduce is all that they exchange.
    plan = {"gate": cmt.ColwiseParallel(), "up": cmt.ColwiseParallel(), "down": cmt.RowwiseParallel()}
    together = parallelize_module(model, mesh, plan)(x)

torch.testing.assert_close(together, alone)
held = sum(plane.to_local().nbytes for plane in model.buffers())
print(f"rank {mesh.get_rank()} of {mesh.size()} on {where} holds {held:,} bytes of weights, and matches one process")
dist.destroy_process_group()
