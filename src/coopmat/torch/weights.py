"""The weight of a quantized layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from coopmat.api.quantized import QuantArray
from coopmat.errors import OperandTypeError, OperandValueError
from coopmat.quant.scheme import QuantScheme
from coopmat.torch import planes as forms
from coopmat.torch.operators import QUANTIZED
from coopmat.torch.planes import Packing, Planes, Settled
from coopmat.torch.shards import Shards, local

# The entry of a state dict that says what the others mean. Schemes that differ can have planes of the same shapes.
_LABEL = "scheme"


class QuantizedWeight(nn.Module):
    """A frozen matrix whose buffers are its packed planes. Tied layers share one, so every copy or move keeps the tie.

    `dtype` is the type of the model that it is in. Only `dequantize` uses it.
    """

    requires_grad = False
    # How each piece is packed, in the form that the operator takes.
    _columns: int
    _packing: str

    def __init__(self, stored: Planes, scheme: QuantScheme, columns: int, dtype: torch.dtype) -> None:
        """`stored` are stored planes, which may be DTensors."""
        super().__init__()
        self.scheme, self.shape, self.dtype = scheme, torch.Size((stored[0].shape[0], columns)), dtype
        self._hold(stored)

    @classmethod
    def _of(cls, array: QuantArray, dtype: torch.dtype) -> Self:
        if array.ndim != 2:
            raise OperandValueError(f"a layer's weight is a matrix, not an array of shape {array.shape}")
        return cls(forms.stored_planes(array), array.scheme, array.shape[1], dtype)

    @classmethod
    def _on_meta(cls, scheme: QuantScheme, shape: Sequence[int], dtype: torch.dtype) -> Self:
        packing = Packing.plain(scheme, shape[1])
        stored = [torch.empty(each, dtype=torch.uint8, device="meta") for each in packing.stored_shapes(shape[0])]
        return cls(stored, packing.scheme, shape[1], dtype)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def extra_repr(self) -> str:
        return str(self.scheme)

    def _linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        return QUANTIZED(input, list(self._buffers.values()), bias, self._columns, self._packing, False)

    def dequantize(self) -> Tensor:
        """The weights, as a new dense tensor."""
        weights = forms.decode(self._local_planes(), self._local_packing(), self.dtype)
        return self._shards().join(weights, self.shape)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Tensor:
        """Serves modules that pass a child's weight to `F.linear`, and turns PyTorch's fused fast paths away."""
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        if function is nn.functional.linear and isinstance(given["weight"], cls):
            return given["weight"]._linear(given["input"], given.get("bias"))
        raise OperandTypeError(
            f"`{getattr(function, '__name__', function)}` cannot take a quantized weight; pass its `dequantize()`, "
            "or name its layer in `convert(..., keep_dense=[...])`"
        )

    def _local_packing(self) -> Packing:
        return Packing.parse(self._columns, self._packing)

    def _local_planes(self) -> list[Tensor]:
        return [local(each) for each in self._buffers.values()]

    def _whole(self) -> Packing:
        return Packing.plain(self.scheme, self.shape[1])

    def _shards(self) -> Shards:
        return Shards.of_packed(self.codes)

    def _stored(self) -> list[Tensor]:
        """A copy of it as stored planes, sharded as it is."""
        whole, shards = self._whole(), self._shards()
        parts = forms.unpack(self._local_planes(), self._local_packing())
        return list(map(shards.join, parts, whole.stored_shapes(self.shape[0]), whole.steps()))

    @torch.inference_mode(False)  # under which tensors keep no count of their changes
    def _hold(self, stored: Planes, *, in_place: bool = False) -> None:
        whole, shards = self._whole(), Shards.of_stored(stored[0])
        piece = Packing.plain(self.scheme, self.shape[1] // shards.pieces)
        planes, packing = forms.pack([local(each) for each in stored], piece)
        if in_place and str(packing) == self._packing:  # a CUDA graph may hold their addresses
            for own, plane in zip(self._local_planes(), planes, strict=True):
                own.copy_(plane)
        else:
            shapes = packing.packed_shapes(shards.pieces, self.shape[0])
            for kind, plane, shape, step in zip(whole.encoding.planes, planes, shapes, whole.steps(), strict=True):
                self.register_buffer(kind.name, shards.join_packed(plane, shape, step))
            self._columns, self._packing = packing.columns, str(packing)
        self._settle()

    def _settle(self) -> None:
        planes = self._local_planes()
        unfit = any(each.is_meta or each.is_inference() or type(each) is not Tensor for each in planes)
        self._settled = None if unfit else Settled(planes, self._local_packing())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`fn` is tried on a stand-in to see what it does, since some casts would not spare the bytes."""
        probe = fn(torch.empty(1, dtype=self.dtype, device=self.device))
        # After `torch.load` with a `map_location`, the order may be another device's.
        packing = self._local_packing()
        if probe.device != self.device or packing != packing.prepared(self.device):
            move = torch.zeros_like if self.codes.is_meta else Tensor.to
            self._hold([move(each, device=probe.device) for each in self._stored()])
        elif probe.is_cpu and probe.is_shared():
            for plane in self._local_planes():
                plane.share_memory_()
            self._settle()
        self.dtype = probe.dtype if probe.is_floating_point() else self.dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_settled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()

    def _label(self) -> bytes:
        return f"{self.scheme} {self.shape[0]}x{self.shape[1]}".encode()

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[prefix + _LABEL] = torch.tensor(list(self._label()), dtype=torch.uint8, device="cpu")
        destination.update(zip((prefix + name for name in self._buffers), self._stored(), strict=True))

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = [prefix + name for name in (_LABEL, *self._buffers)]
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]
        absent = [key for key in keys if key not in state]
        if absent == keys:
            missing += keys
            return
        if keys[0] in state and (label := bytes(state[keys[0]].to(torch.uint8).flatten().tolist())) != self._label():
            raise OperandValueError(
                f"{prefix[:-1]} was saved as {label.decode(errors='replace')}, and this layer holds "
                f"{self._label().decode()}; convert the model with the scheme that it was saved in"
            )
        if absent:
            raise OperandValueError(f"the state lacks {absent[0]}; the parts of a quantized weight load together")
        whole, shards, stored = self._whole(), self._shards(), [state[key] for key in keys[1:]]
        for key, plane, shape in zip(keys[1:], stored, whole.stored_shapes(self.shape[0]), strict=True):
            if plane.dtype != torch.uint8 or plane.shape != shape:
                raise OperandValueError(
                    f"{key} must be torch.uint8 of shape {list(shape)}, not {plane.dtype} of {list(plane.shape)}"
                )
        assigns = metadata.get("assign_to_params_buffers", False)
        if self.codes.is_meta and not assigns:
            raise OperandValueError(f"{prefix[:-1]} is on the meta device; load with `assign=True`")
        device = stored[0].device if assigns else self.device
        self._hold(
            [shards.split(each.to(device), step) for each, step in zip(stored, whole.steps(), strict=True)],
            in_place=not assigns,
        )
