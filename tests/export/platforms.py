"""How each language's exported code is launched, as docs/export.md tells it."""

import ctypes
import math
import struct

import numpy as np
from export import hosted


def on_host_threads(folder, manifest, launch):
    source = (folder / launch["source"]).read_text()
    if manifest["language"] == "hip":
        hosted.code_object(source, manifest["target"])
    kernel = hosted.load(source, launch["entry_point"], manifest["language"], launch["subgroup_size"])
    return lambda _, bound, block, grid: kernel(
        [each.ctypes.data for each in bound], block, grid, launch["workgroup_size"]
    )


def on_cpu(folder, manifest, launch):
    library = folder / f"{launch['entry_point']}.so"
    hosted.run(hosted.clang(), "-shared", folder / launch["binary"], "-lm", "-o", library)
    kernel = ctypes.CDLL(str(library))[launch["entry_point"]]
    kernel.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]

    def dispatch(_, bound, block, grid):
        arguments = struct.pack(f"=qq{1 + len(bound)}Q", *grid[:2], 0, *(each.ctypes.data for each in bound)) + block
        memory = np.empty(launch["details"]["scratch_bytes"] + 64, np.uint8)
        kernel(arguments, -(-memory.ctypes.data // 64) * 64, 0, math.prod(grid))

    return dispatch


def on_cuda(folder, manifest, launch):
    """A context must be current. Buffers go to the device and back around each launch."""
    from coopmat.runtime.cuda.driver import api, check

    module = check(api.cuModuleLoadData((folder / launch["binary"]).read_bytes()))
    function = check(api.cuModuleGetFunction(module, launch["entry_point"].encode()))
    limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(api.cuFuncSetAttribute(function, limit, launch["shared_bytes"]))

    def encode(described, address):
        itemsize = {"u8": 1, "f16": 2, "bf16": 2, "f32": 4}[described["dtype"]]
        swizzle = f"{described['swizzle']}B" if described["swizzle"] else "NONE"
        encoded = check(
            api.cuTensorMapEncodeTiled(
                getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
                len(described["shape"]),
                address + described["offset"] * itemsize,
                [api.cuuint64_t(size) for size in described["shape"]],
                [api.cuuint64_t(stride * itemsize) for stride in described["strides"]],
                [api.cuuint32_t(extent) for extent in described["box"]],
                [api.cuuint32_t(1)] * len(described["shape"]),
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        return ctypes.string_at(encoded.getPtr(), 128)

    def dispatch(maps, bound, block, grid):
        buffers = {id(each): each for each in (*bound, *(described["buffer"] for described in maps))}
        addresses = {key: int(check(api.cuMemAlloc(each.nbytes))) for key, each in buffers.items()}
        for key, each in buffers.items():
            check(api.cuMemcpyHtoD(addresses[key], each.ctypes.data, each.nbytes))
        values = [encode(each, addresses[id(each["buffer"])]) for each in maps]
        values += [struct.pack("Q", addresses[id(each)]) for each in bound]
        values += [block[each["offset"] :] for each in launch["scalars"]]
        parameters = (ctypes.c_char_p * len(values))(*values)
        shape = (*grid, launch["workgroup_size"], 1, 1)
        check(api.cuLaunchKernel(function, *shape, launch["shared_bytes"], 0, ctypes.addressof(parameters), 0))
        for key, each in buffers.items():
            check(api.cuMemcpyDtoH(each.ctypes.data, addresses[key], each.nbytes))
            check(api.cuMemFree(addresses[key]))

    return dispatch
