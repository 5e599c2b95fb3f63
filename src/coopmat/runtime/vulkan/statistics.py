"""What a driver's compiler says of a pipeline: registers, spills and the like, under the driver's own names."""

from __future__ import annotations

import ctypes
import struct
from ctypes import byref, c_uint32

from coopmat.runtime.program import Statistics
from coopmat.runtime.vulkan import structures as vk
from coopmat.runtime.vulkan.context import Context
from coopmat.runtime.vulkan.loader import enumerate_all

FEATURE = "pipelineExecutableInfo"
# For each VkPipelineExecutableStatisticFormatKHR.
_FORMATS = "?qQd"
# RADV's and NVIDIA's names for registers; RADV's and Intel's for those that were spilled.
_REGISTERS, _SPILLS = ("VGPRs", "Register Count"), ("Spilled VGPRs", "Spills")


def read(context: Context, pipeline: int) -> Statistics:
    """For a pipeline that was created to capture them. A compute pipeline has one executable."""
    figures = _figures(context, pipeline)
    registers = next((int(figures[name]) for name in _REGISTERS if name in figures), None)
    spills = next((4 * int(figures[name]) for name in _SPILLS if name in figures), None)
    return Statistics(registers, spills, tuple(figures.items()), _assembly(context, pipeline))


def _figures(context: Context, pipeline: int) -> dict[str, float]:
    command, which = context.commands.GetPipelineExecutableStatisticsKHR, vk.PipelineExecutableInfo(pipeline=pipeline)
    found = enumerate_all(command, vk.PipelineExecutableStatistic, context.handle, byref(which))
    return {each.name.decode(): struct.unpack_from(_FORMATS[each.format], each.value)[0] for each in found}


def _assembly(context: Context, pipeline: int) -> str:
    """The last of the compiler's stages that the driver shows as text."""
    command = context.commands.GetPipelineExecutableInternalRepresentationsKHR
    arguments = context.handle, byref(vk.PipelineExecutableInfo(pipeline=pipeline))
    kind = vk.PipelineExecutableInternalRepresentation
    found = vk.array(kind, enumerate_all(command, kind, *arguments))
    texts = [ctypes.create_string_buffer(each.dataSize + 1) for each in found]
    for each, text in zip(found, texts, strict=True):
        each.pData = ctypes.addressof(text)
    if found:
        command(*arguments, byref(c_uint32(len(found))), found)
    shown = [text.value for each, text in zip(found, texts, strict=True) if each.isText]
    return shown[-1].decode(errors="replace") if shown else ""
