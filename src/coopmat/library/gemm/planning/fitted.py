"""The numbers in the planner's cost model, in clocks and in bytes a clock. `benchmarks/fit_costs.py` fits them."""

from __future__ import annotations

from typing import NamedTuple


class Costs(NamedTuple):
    # ---- Moving data. Limits that are close to each other add up a little, so a time is this norm of them.
    norm: float = 2.56
    # From the L2 to one processor; to each, when all are reading; and from DRAM, as a multiple of the target's rate.
    link_rate: float = 86.4
    cache_rate: float = 95.6
    memory_rate: float = 0.954
    # Times as slow, where a step reads DRAM in short runs.
    shallow_reads: float = 0.98
    # Slower, for each further block that asks at once for the same part of a far larger operand.
    repeated_reads: float = 0.0788
    # For TMA to fill one row of a box that lies past the edge with zeros.
    empty_row: float = 3.45

    # ---- A block's start and end
    store_rate: float = 12.6
    # Times as slow, for a result that lies by columns: through shared memory, and straight from the registers.
    column_stores: float = 1.28
    scattered_stores: float = 1.75
    # Between one block's last product and the next's first, besides its stores.
    block: float = 2140
    # For a workgroup that takes another's place.
    start: float = 1740

    # ---- Split-K: storing partial sums and adding them in a second kernel; or joining them across a cluster.
    sums_store_rate: float = 33.5
    adding_rate: float = 32.1
    second_kernel: float = 2830
    split: float = 99.1
    joining_rate: float = 9.03
    join: float = 538

    # ---- wgmma, as a multiple of its nominal time: at best, and more for a narrow share, a low block or an odd width.
    wgmma: float = 0.841
    narrow_share: float = 0.0485
    low_block: float = 4.28
    odd_width: float = 1.01
    # Likewise for the time that its operands spend on leaving shared memory, and on entering it.
    shared_reads: float = 1.02
    shared_writes: float = 0.25
    # A warpgroup takes at least so long over a stage.
    step: float = 209

    # ---- Decoding for wgmma, for each element of K: in a block, in each row, and in each row for each instruction.
    decoded_wgmma: float = 0.897
    decoding: float = 0.224
    decoding_row: float = 0.0236
    decoding_instruction: float = 0.0066
    # A lone warpgroup has no other's products to hide the start of a stage behind.
    lone_step: float = 113
    # At each stage, for each row of a plane of factors that there is no room to stage.
    unstaged_plane: float = 0.456

    # ---- Likewise for weights that are packed across K, which pass through shared memory: in a block, and for each
    # instruction.
    unpacked_wgmma: float = 1.05
    unpacking: float = 11.2
    unpacking_instruction: float = 0.65

    # ---- Likewise in a sliced block of 16 vectors; and how much slower each vector more is.
    sliced: float = 0.423
    sliced_row: float = 0.0115
    sliced_instruction: float = 0.00935
    sliced_vector: float = 0.0336

    # ---- mma, as a multiple of its nominal time, and more for each side of a share.
    mma: float = 0.839
    mma_loads: float = 8.06
    # For each byte that the multiplying threads copy to a stage themselves.
    background_copy: float = 0.0136
    register_copy: float = 0.025
    # For each weight that is decoded on its way to a stage.
    staged_decoding: float = 0.1
    # For each instruction that decodes a weight for it.
    mma_instruction: float = 0.00881

    # ---- Not a time, and not fitted. Each new kernel keeps its first caller waiting for a second. So that all values
    # of M share a dozen or so, each oddity of a block must promise this gain.
    unusual: float = 1.05


FITTED = Costs()
