"""A whole shader, and what a host must know to run it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from coopmat import ir
from coopmat.codegen.code import Code, entry_point
from coopmat.codegen.wgsl.cooperative import Cooperative
from coopmat.ir import Buffer, ops
from coopmat.targets.webgpu import DAWN_MATRICES, F16, NAGA, WGPU_MATRICES

_SUBGROUPS = "subgroups"
# The WebGPU feature that each WGSL extension needs.
_FEATURES = {
    F16: "shader-f16",
    _SUBGROUPS: "subgroups",
    DAWN_MATRICES: "chromium-experimental-subgroup-matrix",
    WGPU_MATRICES: "experimental-cooperative-matrix",
}
# The IR already has whole subgroups reach these operations together, which the compilers cannot tell.
# naga files its rule for matrices under derivatives.
_UNIFORMITY_RULES = {
    _SUBGROUPS: "subgroup_uniformity",
    DAWN_MATRICES: "chromium.subgroup_matrix_uniformity",
    WGPU_MATRICES: "derivative_uniformity",
}


class Module(Cooperative):
    def __init__(self, kernel: ir.Kernel, groups: Sequence[Sequence[Buffer]]) -> None:
        super().__init__(kernel, groups)
        values = [each for each in kernel.operations if isinstance(each, ops.Value)]
        self._configs = list(dict.fromkeys(each.type.fragment[0] for each in values if each.type.fragment))
        self._uses_subgroups = bool(self._configs) or any(
            isinstance(each, ops.Shuffle | ops.SubgroupReduce | ops.Ballot) for each in values
        )
        self._fields = {parameter: self.names.fresh(parameter.name) for parameter in kernel.parameters}

    def code(self) -> Code:
        kernel = self.kernel
        for builtin in kernel.builtins:
            self.define(builtin, [f"i32({self._builtin(builtin.name)})"], builtin.name)
        for parameter, field in self._fields.items():
            self.line(f"let {field} = parameters.{field};")
            self.known[parameter] = [field]
        for variable in kernel.variables:
            self.known[variable] = self.declare(variable.type, variable.name)
        self.prepare_fills()
        self.block(kernel.body)
        function = "\n".join([*self._signature(), *self.lines, "}"])
        text = "\n\n".join(filter(None, [self._resources(), *self.declarations, function]))
        used = {
            F16: bool(re.search(r"<f16\b", text)),
            _SUBGROUPS: self._uses_subgroups,
            **{each: bool(self._configs) and each in self.extensions for each in (DAWN_MATRICES, WGPU_MATRICES)},
        }
        extensions = [extension for extension, needed in used.items() if needed]
        source = "\n".join([*self._directives(extensions), "", text, ""]).lstrip()
        return Code(kernel, entry_point(kernel), source, details=self._details(extensions))

    def _builtin(self, name: str) -> str:
        size = self.kernel.target.subgroup_size
        if name.startswith("workgroup"):
            return f"group.{name[-1]}"
        if self._uses_subgroups:  # WGSL does not promise that subgroups are runs of `local_index`
            return f"subgroup * {size} + lane" if name == "thread" else name
        return "local_index" + {"thread": "", "subgroup": f" / {size}", "lane": f" % {size}"}[name]

    def _signature(self) -> list[str]:
        inputs = ["@builtin(workgroup_id) group: vec3u", "@builtin(local_invocation_index) local_index: u32"]
        if self._uses_subgroups:
            inputs += ["@builtin(subgroup_id) subgroup: u32", "@builtin(subgroup_invocation_id) lane: u32"]
        return [
            f"@compute @workgroup_size({self.kernel.geometry.threads})",
            f"fn {entry_point(self.kernel)}(",
            *(f"  {each}," for each in inputs),
            ") {",
        ]

    def _resources(self) -> str:
        variables = [
            f"var<storage, {'read_write' if array.written else 'read'}> {array.name}: {array.type_name};"
            for array in self.bindings
        ]
        structure = []
        if self._fields:
            members = [f"  {field}: {parameter.type.dtype}," for parameter, field in self._fields.items()]
            structure = ["struct Parameters {", *members, "}", ""]
            variables.append("var<uniform> parameters: Parameters;")
        return "\n".join([*structure, *(f"@group(0) @binding({at}) {each}" for at, each in enumerate(variables))])

    def _directives(self, extensions: list[str]) -> list[str]:
        named = [each for each in extensions if each != _SUBGROUPS or NAGA not in self.extensions]
        return [
            *(f"enable {each};" for each in named),
            *(f"diagnostic(off, {_UNIFORMITY_RULES[each]});" for each in named if each in _UNIFORMITY_RULES),
        ]

    def _details(self, extensions: list[str]) -> dict[str, Any]:
        threads = self.kernel.geometry.threads
        return {
            "required_features": [_FEATURES[each] for each in extensions],
            "required_limits": {
                "maxComputeInvocationsPerWorkgroup": threads,
                "maxComputeWorkgroupSizeX": threads,
                "maxComputeWorkgroupStorageSize": self.shared_bytes,
                "maxStorageBuffersPerShaderStage": len(self.bindings),
            },
            "subgroup_size": self.kernel.target.subgroup_size if self._uses_subgroups else None,
            "matrices": [
                {"m": each.m, "n": each.n, "k": each.k, "operand": str(each.a_dtype), "result": str(each.acc_dtype)}
                for each in self._configs
            ],
        }
