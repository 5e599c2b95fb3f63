"""The simulator misses each barrier, wait and fence that the tile layer puts into a user's kernel."""

import collections
import functools
import itertools

import numpy as np
from simulator import test_teeth as library
from teeth import Recorder, describe, is_beside, is_caught, is_excused, sites, written_sites

import coopmat as cm
from coopmat.bench import tile_kernels


def ones(*shape):
    return np.ones(shape, np.float16)


def linear(device):
    """Two blocks for one workgroup, so that stages and the writer's memory are used again."""
    arrays = ones(128, 256), ones(64, 256), ones(64), ones(128, 64)
    tile_kernels.linear.launch(*arrays, (64, 64, 32), grid=1, device=device)


def cut_lines(device):
    """The rows are aligned, but end within a line, which is first filled with zeros and then copied again."""
    arrays = ones(64, 128)[:, :100], ones(64, 128)[:, :100], ones(64), ones(64, 64)
    tile_kernels.linear.launch(*arrays, (64, 64, 32), grid=1, device=device)


@cm.kernel
def _backward(x, w, out, in_lockstep: cm.Const[bool]):
    acc = cm.Tile.full((64, 128), 0.0)
    fetch = lambda k: (x.block((0, k), (64, 64)), w.block((k, 0), (64, 128)))  # noqa: E731
    for _, a, b in cm.pipeline(range(0, x.shape[1], 64), fetch):
        acc = cm.dot(a, b, acc)
    out.block((0, 0), (64, 128)).write(acc)
    if in_lockstep:
        cm.local_id()  # code at the thread level rules out warp specialization


def packed_across_k(device):
    """The weights are unpacked into two buffers in turn, so there are enough steps to use one again."""
    w = cm.quantize(ones(256, 128), "q4s,block=32", device="cpu")
    for in_lockstep in (False, True):
        _backward.launch(ones(64, 256), w, ones(64, 128), in_lockstep, grid=1, device=device)


def wgmma_in_lockstep(device):
    """Threads fill the stages, and no unpacking has a fence that would cover theirs."""
    _backward.launch(ones(64, 256), ones(256, 128), ones(64, 128), True, grid=1, device=device)


def flash(device):
    tile_kernels.flash.launch(*(ones(1, 256, 32) for _ in "qkvo"), (128, 32, 32), grid=2, device=device)


def layer_norm(device):
    tile_kernels.layer_norm.launch(ones(1, 2048), ones(2048), ones(2048), ones(1, 2048), 2048, grid=1, device=device)


def decoding(device):
    cm.attention(
        ones(2, 2, 1, 32), ones(2, 1, 512, 32), ones(2, 1, 512, 32), lengths=np.array([500, 77], "i"), device=device
    )


def ragged_prefill(device):
    q, k, v = ones(1, 1, 128, 32), ones(1, 1, 300, 32), ones(1, 1, 300, 32)
    cm.attention(q, k, v, lengths=np.array([150], "i"), device=device)


@cm.kernel
def _unstaged(a, b, out):
    acc = cm.Tile.full((64, 64), 0.0)
    for k in range(0, a.shape[1], 32):
        acc = cm.dot(a.block((0, k), (64, 32)), b.block((k, 0), (32, 64)), acc)
    out.block((0, 0), (64, 64)).write(acc)


def unstaged(device):
    _unstaged.launch(ones(64, 96), ones(96, 64), ones(64, 64), grid=1, device=device)


@cm.kernel
def _twice(a, out):
    acc = cm.Tile.full((64, 64), 0.0)
    for _ in range(out.shape[0] // 32):
        for _, x in cm.pipeline(range(0, a.shape[1], 32), lambda k: a.block((0, k), (64, 32))):
            acc = cm.dot(x, x.mT, acc)
    out.block((0, 0), (64, 64)).write(acc)


def twice(device):
    """The second pipeline fills stages that the first may still be reading."""
    _twice.launch(ones(64, 96), ones(64, 64), grid=1, device=device)


@cm.kernel
def _powers(a, out):
    x = cm.Tile.full((64, 64), 2.0**-12)
    for corner in range(0, a.shape[0], 64):
        factor = a.block((corner, 0), (64, 64))
        for _ in range(out.shape[0] // 64):
            x = x.astype("f16") @ factor
    out.block((0, 0), (64, 64)).write(x)


def powers(device):
    """Nothing else in its loops has a barrier that would cover those of the block which is loaded once."""
    _powers.launch(ones(128, 64), ones(64, 64), grid=1, device=device)


def _fill_by_columns(table, value):
    for at in range(cm.local_id(), 32 * 32, cm.workgroup_size()):
        table[at % 32, at // 32] = value


@cm.kernel
def _through_memory(a, spare, out):
    """It multiplies shared and global memory that its own threads fill, and reads back what it has written."""
    table, acc, corner = cm.shared((32, 32), "f16"), cm.Tile.full((32, 32), 0.0), ((0, 0), (32, 32))
    for step in range(a.shape[0] // 16):
        _fill_by_columns(table, a[step, 0])
        acc = cm.dot(table, table, acc)
    _fill_by_columns(spare, a[0, 0])
    acc = cm.dot(spare.block(*corner), spare.block(*corner), acc)
    out.block(*corner).write(acc + acc.mT)
    out.mT.block(*corner).read().sum(0).print()


def through_memory(device):
    _through_memory.launch(ones(32, 1) / 8, ones(32, 32), ones(32, 32), grid=1, subgroups=4, device=device)


def long_blocks(device):
    cm.matmul(ones(1, 2048), ones(2048, 1), activations="q8s,block=2048", strategy="naive", device=device)


def pair_tables(device):
    weights = cm.quantize(ones(16, 512), "nf4", device="cpu")
    for rows in (1, 16):
        cm.matmul(ones(rows, 512), weights.mT, device=device)


def gathered_experts(device, unit="auto"):
    rows, ends = np.arange(130, dtype="i") % 7, np.array([1, 130], "i")
    cm.grouped_matmul(ones(7, 128), ones(2, 16, 128).mT, ends, gather=rows, device=device, unit=unit)


@cm.kernel
def _scaled(a, b, out):
    acc = cm.Tile.full((128, 64), 0.0)
    fetch = lambda k: (a.block((0, k), (128, 128)), b.block((0, k), (64, 128)))  # noqa: E731
    for _, x, y in cm.pipeline(range(0, a.shape[1], 128), fetch):
        acc = cm.dot(x, y.mT, acc * 0.5)
    out.block((0, 0), (128, 64)).write(acc)


def tensor_memory(device):
    """Products that are waited for one by one, with staged scales; and a ring that threads fill."""
    a, b = (cm.quantize(ones(rows, 256), "mxfp8", device="cpu") for rows in (128, 64))
    _scaled.launch(a, b, ones(128, 64), grid=1, device=device, unit="tcgen05")
    gathered_experts(device, "tcgen05")


EVERYWHERE = unstaged, twice, powers, linear, flash, layer_norm, decoding, ragged_prefill
SCENARIOS = {
    "sm_90a": (*EVERYWHERE, gathered_experts, packed_across_k, wgmma_in_lockstep, pair_tables),
    "sm_80": (*EVERYWHERE, through_memory, long_blocks, cut_lines),
    "vulkan": EVERYWHERE,
    "sm_100a": (tensor_memory,),
}


@functools.cache
def users_launches():
    devices = {target: Recorder(target) for target in SCENARIOS}
    for target, device in devices.items():
        for scenario in SCENARIOS[target]:
            scenario(device)
    return [launch for device in devices.values() for launch in device.launches]


def librarys_launches():
    """Traced but not run. The last strategy of each loop has the most sites, so those come first."""
    loops = collections.defaultdict(list)
    for name in sorted(cm.strategies(), key=lambda name: name.endswith("wgmma"))[::-1]:
        strategy = cm.Strategy(name)
        loops[strategy.loop, strategy.tile].append(name)
    for name in filter(None, itertools.chain(*itertools.zip_longest(*loops.values()))):
        for scenario in library.scenarios(name):
            yield from library.launches(name, scenario, run=False)


def test_the_scenarios_reach_every_site_in_the_source():
    """Those here, and the library's. The removal of a barrier that none of them traces could not be tried."""
    unreached = set(written_sites())
    assert len(unreached) > 60
    for kernel, _, _ in itertools.chain(users_launches(), librarys_launches()):
        if not (unreached := unreached - {location for location, _ in sites(kernel)}):
            break
    assert not unreached, f"add a scenario that reaches\n{describe((each, 'a call') for each in unreached)}"


def test_every_removal_is_caught_in_some_kernel():
    """In one kernel a barrier may be covered by the next, so each need only be missed somewhere."""
    launches = users_launches()
    found = {site for kernel, _, _ in launches for site in sites(kernel) if not is_excused(site[0])}
    # The library's own test goes through the specialized rings, but has no threads fill them.
    rings, filling = ("specialized.py", "issuing.py"), ("arrive_after_copies", "copies_by(AsyncCopy)")
    survivors = {site for site in found if not site[0].file.endswith(rings) or is_beside(site[0], *filling)}
    assert len(survivors) > 20
    for launch in launches:
        missed = {site[0] for site in survivors & sites(launch[0]) if is_caught(site, *launch)}
        survivors = {site for site in survivors if site[0] not in missed}
    assert not survivors, f"nothing notices the removal of\n{describe(survivors)}"
