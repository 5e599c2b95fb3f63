"""The CUDA dialect's instructions for many threads at once: barriers, tensor cores and background copies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from coopmat.codegen.cuda.scalar import Operand, ptx_type
from coopmat.codegen.cuda.tcgen05 import Tcgen05Writer
from coopmat.codegen.listing import lanes_per_word
from coopmat.dtypes import float32, int32, uint32
from coopmat.ir import Buffer, Mbarriers, ops
from coopmat.ir.types import INT32
from coopmat.targets import Feature, MmaConfig, nvidia

_QUEUES = {"copy": "cp.async.{}", "tma_store": "cp.async.bulk.{}", "wgmma": "wgmma.{}.sync.aligned"}
_SCALED_KINDS = {1: "mxf8f6f4", 2: "mxf4", 4: "mxf4nvf4"}
_DESCRIPTOR_SWIZZLES = {128: 1, 64: 2, 32: 3}


def _numbered(groups: Sequence[Sequence[Operand]]) -> list[str]:
    """Each group's placeholders, as a comma-separated list."""
    lists, start = [], 0
    for group in groups:
        lists.append(", ".join(f"%{number}" for number in range(start, start + len(group))))
        start += len(group)
    return lists


def _flat(groups: Sequence[Sequence[Operand]]) -> list[Operand]:
    return [each for group in groups for each in group]


def _option(name: str, is_wanted: bool) -> str:
    return f".{name}" if is_wanted else ""


def _sum_type(config: MmaConfig) -> str:
    """An unsigned sum wraps just as a signed one does."""
    return ptx_type(int32 if config.acc_dtype is uint32 else config.acc_dtype)


class CudaWriter(Tcgen05Writer):
    def preamble(self) -> None:
        super().preamble()
        if self.maps or self.kernel.mbarriers:
            # One thread does it all, since the hardware would run several threads' instructions one by one anyway.
            with self.braces("if (threadIdx.x == 0)"):
                self._set_up_copies()
        if self.kernel.mbarriers:
            self.write_barrier(ops.Barrier("workgroup"))
            if self.kernel.geometry.cluster > 1:  # relaxed, since a release would wait for the whole memory system
                self.asm("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def _set_up_copies(self) -> None:
        for name in self.maps.values():
            self.asm("prefetch.tensormap [%0];", [("l", f"&{name}")])
        for barriers in self.kernel.mbarriers:
            with self.braces(f"for (int i = 0; i < {barriers.count}; ++i)"):
                address = f"shared_address + {self.kernel.shared_offsets[barriers]} + 8 * i"
                self.asm(f"mbarrier.init.shared.b64 [%0], {barriers.arrivals};", [("r", address)])
        if self.kernel.mbarriers and self.version >= 90:
            self.asm("fence.mbarrier_init.release.cluster;")

    def write_for(self, operation: ops.For) -> None:
        if any(isinstance(each, ops.TensorLoad | ops.TmemMulAdd) for each in ops.walk(operation.body)):
            self.line("#pragma unroll 1")  # left to itself, the compiler makes four copies, which are slower
        super().write_for(operation)

    # ---- Subgroups and barriers

    def write_barrier(self, operation: ops.Barrier) -> None:
        if operation.scope == "cluster":
            self.asm("barrier.cluster.arrive; barrier.cluster.wait;")
        else:
            self.line("__syncwarp();" if operation.scope == "subgroup" else "__syncthreads();")

    def write_named_barrier(self, operation: ops.NamedBarrier) -> None:
        self.asm(
            f"bar.{'sync' if operation.wait else 'arrive'} %0, {operation.threads};", self.operands(operation.number)
        )

    def write_shuffle(self, operation: ops.Shuffle) -> None:
        function = "__shfl_xor_sync" if operation.mode == "xor" else "__shfl_sync"
        lane = operation.lane
        # The instruction itself ignores all but five bits, which ptxas does not know.
        if isinstance(lane, ops.Binary) and lane.operator == "and" and getattr(lane.right, "value", None) == 31:
            lane = lane.left
        self.define(operation, [f"{function}(~0u, {self.word(operation.value)}, {self.word(lane)})"])

    def write_subgroup_reduce(self, operation: ops.SubgroupReduce) -> None:
        name, dtype, total = operation.operator[:3], operation.type.dtype, self.word(operation.value)
        if dtype is not float32 and self.version >= 80:
            self.define(operation, [f"__reduce_{name}_sync(~0u, {total})"])
            return
        for mask in (16, 8, 4, 2, 1):
            other = f"__shfl_xor_sync(~0u, {total}, {mask})"
            summand = f"(unsigned){total}" if dtype is int32 else total
            total = self.temporary(dtype, f"{summand} + {other}" if name == "add" else f"{name}({total}, {other})")
        self.known[operation] = [total]

    def write_ballot(self, operation: ops.Ballot) -> None:
        self.define(operation, [f"__ballot_sync(~0u, {self.word(operation.condition)})"])

    def write_elect(self, operation: ops.Elect) -> None:
        (name,) = self.declare(INT32)
        text = "{.reg .pred elected; elect.sync _|elected, 0xffffffff; selp.b32 %0, 1, 0, elected;}"
        self.asm(text, outputs=[("=r", name)])
        self.define(operation, [f"{name} != 0"])

    # ---- mma

    def write_lane_mul_add(self, operation: ops.LaneMulAdd) -> None:
        config = operation.config
        groups = [self.results(operation), *map(self.operands, ops.operands(operation))]
        numbers = _numbered(groups)
        name = f"mma.sync.aligned.m{config.m}n{config.n}k{config.k}.row.col{_option('satfinite', config.saturating)}"
        types = f"{_sum_type(config)}.{ptx_type(config.a_dtype)}.{ptx_type(config.b_dtype)}.{_sum_type(config)}"
        if config.scale_block:
            blocks = config.k // config.scale_block
            name += f".kind::{_SCALED_KINDS[blocks]}.block_scale.scale_vec::{blocks}X"
            types += f".{config.scale_dtype}"
        # Each word of scales is followed by the first byte and lane that count.
        listed = ", ".join([*(f"{{{each}}}" for each in numbers[:4]), *(f"{each}, {{0, 0}}" for each in numbers[4:])])
        self.asm(f"{name}.{types} {listed};", _flat(groups[1:]), groups[0], memory=False)

    def write_load_matrices(self, operation: ops.LoadMatrices) -> None:
        outputs, address = self.results(operation), [self.stage_address(operation.buffer, operation.index)]
        name = f"ldmatrix.sync.aligned.m8n8.x{len(outputs)}{_option('trans', operation.transposed)}.shared.b16"
        self.asm("{} {{{}}}, [{}];".format(name, *_numbered([outputs, address])), address, outputs)

    def write_store_matrices(self, operation: ops.StoreMatrices) -> None:
        address, values = [self.shared_address(operation.buffer, operation.index)], self.operands(operation.value)
        name = f"stmatrix.sync.aligned.m8n8.x{len(values)}{_option('trans', operation.transposed)}.shared.b16"
        self.asm("{} [{}], {{{}}};".format(name, *_numbered([address, values])), address + values)

    # ---- Background copies

    def write_copy_async(self, operation: ops.CopyAsync) -> None:
        size = operation.source.dtype.itemsize
        nbytes = operation.count * size
        text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], {nbytes}"
        inputs = [
            self.stage_address(operation.destination, operation.destination_index),
            ("l", self.pointer(operation.source, operation.source_index)),
        ]
        # A copy of all or nothing can take a predicate. With a length, ptxas adds a dozen instructions. tcgen05's
        # few copies of scales keep theirs, since the verifier of those kernels reads no other form.
        valid, keeps_length = operation.valid, nbytes == 4 and self.kernel.target.has(Feature.TCGEN05)
        if isinstance(valid, ops.Select) and valid.facts.divisor >= operation.count and not keeps_length:
            text = f"{{.reg .pred p; setp.eq.b32 p, %2, 0; {text}, p;}}"
            self.asm(text, [*inputs, ("r", self.word(valid))])
        else:
            self.asm(f"{text}, %2;", [*inputs, ("r", f"{self.word(valid)} * {size}")])

    def write_commit(self, operation: ops.Commit) -> None:
        self.asm(_QUEUES[operation.queue].format("commit_group") + ";")

    def write_wait(self, operation: ops.Wait) -> None:
        name = _QUEUES[operation.queue].format("wait_group")
        self.asm(f"{name}{_option('read', operation.reads_only)} {operation.pending};")

    def write_mbarrier_arrive(self, operation: ops.MbarrierArrive) -> None:
        inputs = [self.shared_address(operation.barriers, operation.index)]
        if operation.after_copies:
            self.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", inputs)
            return
        name, count = "mbarrier.arrive", ""
        if operation.expected_bytes is not None:
            name, count = "mbarrier.arrive.expect_tx", ", %1"
            inputs += self.operands(operation.expected_bytes)
        if operation.rank is None:
            self.asm(f"{{.reg .b64 state; {name}.shared.b64 state, [%0]{count};}}", inputs)
        else:
            remote = f".reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %{len(inputs)};"
            self.asm(
                f"{{{remote} {name}.shared::cluster.b64 _, [remote]{count};}}", inputs + self.operands(operation.rank)
            )

    def write_mbarrier_wait(self, operation: ops.MbarrierWait) -> None:
        scope = ".acquire.cluster" if operation.barriers in self._cluster_barriers else ""
        test = f"mbarrier.{'try' if self.version >= 90 else 'test'}_wait.parity{scope}.shared.b64 done, [%0], %1;"
        inputs = [self.shared_address(operation.barriers, operation.index), *self.operands(operation.parity)]
        self.asm(f"{{.reg .pred done; again: {test} @!done bra again;}}", inputs)

    @cached_property
    def _cluster_barriers(self) -> set[Mbarriers]:
        """A wait on these must acquire across the cluster, to see what another workgroup stored."""
        return {each.barriers for each in self.kernel.operations if isinstance(each, ops.ClusterStore)}

    def write_cluster_store(self, operation: ops.ClusterStore) -> None:
        groups = [
            [self.shared_address(operation.buffer, operation.index)],
            [self.shared_address(operation.barriers, operation.barrier_index)],
            self.operands(operation.rank),
            self.operands(operation.value),
        ]
        (place, barrier, rank, words), count = _numbered(groups), len(groups[-1])
        remote = (
            f"mapa.shared::cluster.u32 place, {place}, {rank}; mapa.shared::cluster.u32 barrier, {barrier}, {rank};"
        )
        name = "st.async.shared::cluster.mbarrier::complete_tx::bytes"
        if count > 1:
            name, words = f"{name}.v{count}", f"{{{words}}}"
        store = f"{name}.b32 [place], {words}, [barrier];"
        self.asm(f"{{.reg .b32 place, barrier; {remote} {store}}}", _flat(groups))

    def _tensor_operands(self, operation: ops.TensorLoad | ops.TensorStore) -> list[list[Operand]]:
        coordinates = [each for coordinate in operation.coordinates for each in self.operands(coordinate)]
        return [
            [self.shared_address(operation.buffer, operation.index)],
            [("l", f"&{self.maps[operation.map]}")],
            coordinates,
        ]

    def write_tensor_load(self, operation: ops.TensorLoad) -> None:
        groups = [*self._tensor_operands(operation), [self.shared_address(operation.barriers, operation.barrier_index)]]
        # From sm_120 on, `shared::cluster` links in a fallback from the driver that takes gigabytes of stack. Earlier
        # GPUs keep it, since compilers before CUDA 12.8 have no `shared::cta` form.
        is_local = operation.multicast is None and nvidia.version(self.kernel.target.name) >= 120
        space = "shared::cta" if is_local else "shared::cluster"
        name = f"cp.async.bulk.tensor.{len(operation.coordinates)}d.{space}.global.mbarrier::complete_tx::bytes"
        text = name + " [{}], [{}, {{{}}}], [{}];"
        if operation.multicast is not None:
            groups.append([("h", f"(unsigned short){self.word(operation.multicast)}")])
            text = name + ".multicast::cluster [{}], [{}, {{{}}}], [{}], {};"
        self.asm(text.format(*_numbered(groups)), _flat(groups))

    def write_tensor_store(self, operation: ops.TensorStore) -> None:
        groups = self._tensor_operands(operation)
        text = (
            f"cp.async.bulk.tensor.{len(operation.coordinates)}d.global.shared::cta.bulk_group"
            + " [{1}, {{{2}}}], [{0}];"
        )
        self.asm(text.format(*_numbered(groups)), _flat(groups))

    def write_proxy_fence(self, operation: ops.ProxyFence) -> None:
        self.asm("fence.proxy.async.shared::cta;")

    # ---- wgmma

    @cached_property
    def _accumulators(self) -> set[Buffer]:
        return {each.accumulator for each in self.kernel.operations if isinstance(each, ops.WarpgroupMulAdd)}

    def _registers(self, buffer: Buffer) -> list[Operand]:
        letter = "+f" if buffer.dtype is float32 else "+r"
        return [
            (letter, f"{self.arrays[buffer]}[{word}]") for word in range(buffer.size // lanes_per_word(buffer.dtype))
        ]

    def _register_of(self, buffer: Buffer, index: ops.Value) -> tuple[Operand, int]:
        """The register that holds an accumulator's element, and the element's first bit in it."""
        assert isinstance(index, ops.Constant)
        word, lane = divmod(int(index.value), lanes_per_word(buffer.dtype))
        return self._registers(buffer)[word], lane * buffer.dtype.bits

    def declare_private(self, buffer: Buffer) -> None:
        if buffer not in self._accumulators:
            super().declare_private(buffer)
            return
        self.arrays[buffer] = name = self.names.fresh(buffer.name)
        zeroed = " = {}" if buffer.dtype.is_narrow else ""
        self.line(f"{self.type_name(buffer.dtype)} {name}[{len(self._registers(buffer))}]{zeroed};")

    def write_load(self, operation: ops.Load) -> None:
        if operation.buffer not in self._accumulators:
            super().write_load(operation)
            return
        register, shift = self._register_of(operation.buffer, operation.index)
        self.asm("", outputs=[register])  # keeps the compiler from moving the read above a wait
        self.define(
            operation, [f"{register[1]} >> {shift} & 0xffffu" if operation.type.dtype.is_narrow else register[1]]
        )

    def write_store(self, operation: ops.Store) -> None:
        if operation.buffer not in self._accumulators:
            super().write_store(operation)
            return
        register, shift = self._register_of(operation.buffer, operation.index)
        word = self.word(operation.value)
        if operation.buffer.dtype.is_narrow:
            word = f"({register[1]} & {0xFFFF0000 >> shift:#x}u) | {word} << {shift}"
        self.line(f"{register[1]} = {word};")
        self.asm("", outputs=[register])  # keeps the compiler from moving the write below a fence

    def _descriptor(self, operand: ops.SharedOperand) -> Operand:
        """PTX ISA 9.7.15.5.1: address, slab pitch and 8-row pitch in units of 16 bytes, and the swizzle."""
        leading = operand.slab_pitch * operand.buffer.dtype.itemsize // 16 if operand.transposed else 1
        high = 8 * operand.swizzle // 16 | _DESCRIPTOR_SWIZZLES[operand.swizzle] << 30
        # Summed in 16-byte units, so that a step along K is one addition.
        start = (
            f"(shared_address & 0x3ffff) / 16 + {self.kernel.shared_offsets[operand.buffer] // 16 + (leading << 16)}"
        )
        return "l", f"{high:#x}ull << 32 | ({start} + {self.in_chunks(operand.index, operand.buffer.dtype)})"

    def write_warpgroup_fence(self, operation: ops.WarpgroupFence) -> None:
        self.asm("wgmma.fence.sync.aligned;")

    def write_warpgroup_mul_add(self, operation: ops.WarpgroupMulAdd) -> None:
        config, a, b = operation.config, operation.a, operation.b
        shared = [each for each in (a, b) if isinstance(each, ops.SharedOperand)]
        groups = [
            self._registers(operation.accumulator),
            [self._descriptor(a)] if isinstance(a, ops.SharedOperand) else self.operands(a),
            [self._descriptor(b)],
            [("r", f"(int){self.word(operation.accumulate)}")],
        ]
        total, left, right, accumulate = _numbered(groups)
        arguments = [f"{{{total}}}", left if len(shared) == 2 else f"{{{left}}}", right, "keep"]
        if config.a_dtype.is_float:
            arguments += ["1", "1"]  # the operands' signs
        arguments += [str(int(each.transposed)) for each in shared if config.a_dtype.bits == 16]
        types = f"{_sum_type(config)}.{ptx_type(config.a_dtype)}.{ptx_type(config.b_dtype)}"
        name = f"wgmma.mma_async.sync.aligned.m{config.m}n{config.n}k{config.k}.{types}"
        text = f"{{.reg .pred keep; setp.ne.b32 keep, {accumulate}, 0; {name} {', '.join(arguments)};}}"
        self.asm(text, _flat(groups[1:]), groups[0])

    # ---- Registers and launches

    def write_set_registers(self, operation: ops.SetRegisters) -> None:
        self.asm(f"setmaxnreg.{'inc' if operation.increase else 'dec'}.sync.aligned.u32 {operation.count};")

    def write_launch_order(self, operation: ops.LaunchOrder) -> None:
        self.asm(f"griddepcontrol.{'wait' if operation.action == 'await_previous' else 'launch_dependents'};")
