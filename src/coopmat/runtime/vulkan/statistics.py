"""What a driver's compiler says of a pipeline: registers, spills and the like, under the driver's own names."""

from __future__ import annotations

import ctypes
import struct
from ctypes import byref, c_uint32

from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.loader import enumerate_all

FEATURE = "pipelineExecutableInfo"
# For each VkPipelineExecutableStatisticFormatKHR.
_FORMATS = "?qQd"


def statistics(context: Context, pipeline: int) -> dict[str, float]:
    """For a pipeline that was created to capture them. A compute pipeline has one executable."""
    command, which = context.commands.GetPipelineExecutableStatisticsKHR, vk.PipelineExecutableInfo(pipeline=pipeline)
    found = enumerate_all(command, vk.PipelineExecutableStatistic, context.handle, byref(which))
    return {each.name.decode(): struct.unpack_from(_FORMATS[each.format], each.value)[0] for each in found}


def listings(context: Context, pipeline: int) -> dict[str, str]:
    """Its text at each stage of the compiler that the driver shows, by name. The machine's assembly comes last."""
    command = context.commands.GetPipelineExecutableInternalRepresentationsKHR
    arguments = context.handle, byref(vk.PipelineExecutableInfo(pipeline=pipeline))
    kind = vk.PipelineExecutableInternalRepresentation
    found = vk.array(kind, enumerate_all(command, kind, *arguments))
    texts = [ctypes.create_string_buffer(each.dataSize + 1) for each in found]
    for each, text in zip(found, texts, strict=True):
        each.pData = ctypes.addressof(text)
    if found:
        command(*arguments, byref(c_uint32(len(found))), found)
    pairs = zip(found, texts, strict=True)
    return {each.name.decode(): text.value.decode(errors="replace") for each, text in pairs if each.isText}
