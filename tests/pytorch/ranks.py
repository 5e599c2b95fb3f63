"""What each process of `test_distributed.py` runs. Every check compares with the result of one process."""

import copy
import datetime
import itertools
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from tensors import Q4, assert_near, cmt, nn, quantized_layer, torch, trainable
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode

import coopmat as cm

WHOLE = Replicate()
AFFINE = "q4f,block=32,scale=f16,zero_point"


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach(), mesh, placements).requires_grad_(tensor.requires_grad)


def assert_same_product(multiply, mesh, operands, placements):
    """Returns the result's placements, and how many collectives it took."""
    sharded = [spread(each, mesh, *own) for each, own in zip(operands, placements, strict=True)]
    with CommDebugMode() as communication:
        result = multiply(*sharded)
    expected = multiply(*operands)
    assert_near(result.full_tensor(), expected, 4096)
    seed = torch.randn_like(expected)
    ours, theirs = ([each for each in given if each.requires_grad] for given in (sharded, operands))
    ours, theirs = torch.autograd.grad(result.full_tensor(), ours, seed), torch.autograd.grad(expected, theirs, seed)
    for own, other in zip(ours, theirs, strict=True):
        assert_near(own.full_tensor(), other, 4096)
    return result.placements, communication.get_total_counts()


def dense_rules(mesh, folder):
    """Operands that are sharded as a rule says are multiplied where they are. Odd sizes make uneven shards."""
    for shapes, placements, expected in [
        ([(3, 5, 7), (3, 7, 9), (5, 9)], [Shard(0), Shard(0), WHOLE], Shard(0)),
        ([(3, 5, 7), (1, 7, 9), (3, 1, 1)], [Shard(0), WHOLE, Shard(0)], Shard(0)),
        ([(3, 5, 7), (7, 9), (9,)], [Shard(1), WHOLE, WHOLE], Shard(1)),
        ([(3, 5, 7), (7, 9), (9,)], [WHOLE, Shard(1), Shard(0)], Shard(2)),
        ([(3, 5, 7), (7, 9), (9,)], [Shard(2), Shard(0), WHOLE], Partial()),
        ([(7,), (7, 9), (1,)], [WHOLE, Shard(1), WHOLE], Shard(0)),
        ([(5, 7), (7, 9), (9,)], [Shard(0), Shard(1), WHOLE], None),
    ]:
        operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
        found, collectives = assert_same_product(cmt.matmul, mesh, operands, [[each] for each in placements])
        assert (found, collectives) == ((expected,), 0) if expected else collectives > 0


def quantized_product(scheme, rows, pieces):
    """A function of the input, the bias and the planes; and those."""
    weights = [quantized_layer(scheme, (rows, 200), seed=seed)[0].weight for seed in range(pieces)]
    planes = [torch.cat(each) for each in zip(*(weight._planes() for weight in weights), strict=True)]
    x, bias = (torch.randn(shape, requires_grad=True) for shape in ((4, 6, 200 * pieces), (rows,)))

    def multiply(x, bias, *planes):
        return torch.ops.coopmat.quantized_linear(x, planes, bias, 200, weights[0]._layout.packing, False)

    return multiply, [x, bias, *planes]


def quantized_rules(mesh, folder):
    multiply, operands = quantized_product(Q4, 24, 2)
    for x, bias, planes, expected in [
        (Shard(0), WHOLE, WHOLE, Shard(0)),
        (Shard(1), WHOLE, WHOLE, Shard(1)),
        (WHOLE, Shard(0), Shard(1), Shard(2)),
        (Shard(2), WHOLE, Shard(0), Partial()),
    ]:
        assert assert_same_product(multiply, mesh, operands, [[x], [bias], [planes], [planes]]) == ((expected,), 0)
    # Here an even cut of each plane would give the ranks 32 rows, and scales for 48 and 16.
    multiply, operands = quantized_product("q4s,block=24x128,scale=bf16", 64, 1)
    assert assert_same_product(multiply, mesh, operands, [[WHOLE], [Shard(0)], [Shard(1)], [Shard(1)]])[1] > 0


def two_axes(mesh, folder):
    """Every pair of placements on a mesh of two axes."""
    mesh = dist.init_device_mesh("cpu", (mesh.size() // 2, 2))
    multiply, operands = quantized_product(Q4, 24, 2)
    for x, planes in itertools.product([(Shard(0), Shard(2)), (WHOLE, Shard(1))], [(WHOLE, Shard(0)), (Shard(1),) * 2]):
        assert_same_product(multiply, mesh, operands, [x, (WHOLE, WHOLE), planes, planes])


def block(scheme, hidden):
    return cmt.convert(nn.Sequential(nn.Linear(40, hidden), nn.ReLU(), nn.Linear(hidden, 24)), scheme)


def parallelized(model, mesh, styles=cmt):
    plan = {"0": styles.ColwiseParallel(), "2": styles.RowwiseParallel()}
    return parallel.parallelize_module(copy.deepcopy(model), mesh, plan)


def assert_same_block(scheme, mesh, styles=cmt):
    """The hidden size leaves padding in each shard's rows."""
    model = block(scheme, 96 * mesh.size())
    sharded, x = parallelized(model, mesh, styles), torch.randn(2, 3, 40)
    with CommDebugMode() as communication, torch.no_grad():
        sharded(x)
    assert communication.get_total_counts() == 1
    assert_near(result := sharded(x.requires_grad_()), expected := model(x), 4096)
    ours = torch.autograd.grad(result, [x, *trainable(sharded)], seed := torch.randn_like(expected))
    for own, other in zip(ours, torch.autograd.grad(expected, [x, *trainable(model)], seed), strict=True):
        assert_near(own.full_tensor() if isinstance(own, DTensor) else own, other, 4096)
    for own, other in zip(sharded[::2], model[::2], strict=True) if scheme else ():
        assert torch.equal(own.weight.dequantize().full_tensor(), other.weight.dequantize())
        assert own.weight.nbytes < other.weight.nbytes


def parallel_layers(mesh, folder):
    assert_same_block(None, mesh)
    assert_same_block(AFFINE, mesh)


def more_parallel_layers(mesh, folder):
    assert_same_block(None, mesh, parallel)
    assert_same_block("q8s,block=1xall", mesh)
    assert_same_block("q8s,block=16x16,tensor_scale", mesh)


def uneven_and_impossible_shards(mesh, folder):
    layer, x = quantized_layer(shape=(25, 384))[0], torch.randn(3, 384)
    sharded = parallel.parallelize_module(copy.deepcopy(layer), mesh, cmt.ColwiseParallel(output_layouts=WHOLE))
    assert_near(sharded(x), layer(x), 4096)
    with pytest.raises(cm.CoopmatError, match=r"384 input features .* multiples of 128"):
        parallel.parallelize_module(layer, mesh, cmt.RowwiseParallel())
    with pytest.raises(cm.CoopmatError, match="before sharding"):
        cmt.convert(parallelized(block(None, 256), mesh), Q4)


def the_first_ranks_weights_count(mesh, folder):
    first, own = (quantized_layer(seed=seed)[0] for seed in (0, mesh.get_rank()))
    parallel.parallelize_module(own, mesh, cmt.ColwiseParallel())
    assert torch.equal(own.weight.dequantize().full_tensor(), first.weight.dequantize())


def data_parallel_layers(mesh, folder):
    layer, x = quantized_layer()[0], torch.randn(6, 256)
    replicated = distribute_module(copy.deepcopy(layer), mesh)
    replicated.load_state_dict(replicated.state_dict())
    result = replicated(spread(x, mesh, Shard(0)))
    assert result.placements == (Shard(0),)
    assert_near(result.full_tensor(), layer(x), 4096)


def distributed_data_parallel(mesh, folder):
    layer, weights = quantized_layer()
    nn.parallel.DistributedDataParallel(layer)(torch.ones(3, 256) * mesh.get_rank()).sum().backward()
    assert torch.equal(layer.weight.dequantize(), weights.float()) and (layer.bias.grad == 3).all()


def checkpoints(mesh, folder):
    """A sharded state is the plain one, cut up, so it loads under any other sharding."""
    model, other = (block(AFFINE, 96 * mesh.size()) for _ in range(2))
    sharded, x = parallelized(model, mesh), torch.randn(2, 3, 40)
    checkpoint.save(sharded.state_dict(), checkpoint_id=folder / "checkpoint")
    for target in (copy.deepcopy(other), parallelized(other, mesh)):
        checkpoint.load(state := target.state_dict(), checkpoint_id=folder / "checkpoint")
        target.load_state_dict(state)
        assert_near(target(x), model(x), 4096)
    target[2].load_state_dict(other[2].state_dict() | {"bias": target[2].bias})
    assert torch.equal(target[2].weight.dequantize().full_tensor(), other[2].weight.dequantize())
    assert torch.equal(copy.deepcopy(sharded).double().float()(x), sharded(x))


def compiled_layers(mesh, folder):
    model = block(AFFINE, 96 * mesh.size())
    x = torch.randn(2, 3, 40)
    with torch.no_grad():
        assert_near(torch.compile(parallelized(model, mesh), fullgraph=True, backend="aot_eager")(x), model(x), 4096)


if __name__ == "__main__":
    rank, size, folder, *checks = sys.argv[1:]
    store, timeout = dist.FileStore(f"{folder}/store", int(size)), datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=int(size), timeout=timeout)
    cmt.planes.target_of = lambda _: cm.target("sm_90a")
    for check in checks:
        torch.manual_seed(0)
        globals()[check](dist.init_device_mesh("cpu", (int(size),)), Path(folder))
        print(check, flush=True)
    dist.destroy_process_group()
