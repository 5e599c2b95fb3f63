"""The description of a quantization that users write."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from coopmat.dtypes import as_dtype
from coopmat.errors import InvalidConfigError, OperandTypeError, OperandValueError
from coopmat.quant.formats import GROUPS, SCALES, TENSOR_SCALES, VALUES, ZERO_POINTS, Factor, Format
from coopmat.quant.gguf_types import FIXED, SPELLED_OUT

Block = int | tuple[int | None, ...] | None

PRESETS: dict[str, dict[str, Any]] = {
    "mxfp4": {"value": "e2m1", "block": 32, "scale": "ue8m0", "store": "native"},
    "mxfp8": {"value": "e4m3", "block": 32, "scale": "ue8m0", "store": "native"},
    "nvfp4": {"value": "e2m1", "block": 16, "scale": "ue4m3", "store": "native", "tensor_scale": True},
    "nf4": {"block": 64},
    "fp4": {"block": 64},
    **SPELLED_OUT,
    **{name: {"block": format.block, "scale": "f16"} for name, format in FIXED.items()},
}
# For each option that adds a factor, which one by its value.
_FLAGS: dict[str, dict[bool | str, Factor]] = {
    "tensor_scale": TENSOR_SCALES,
    "zero_point": ZERO_POINTS,
    "act_order": {True: GROUPS},
}
_DEFAULTS: dict[str, Any] = {"block": None, "scale": "f32", "store": "u32"} | dict.fromkeys(_FLAGS, False)
_LONGEST_BLOCK = 1 << 24


@dataclass(frozen=True, repr=False)
class QuantScheme:
    """How weights are quantized: `QuantScheme("q4s", block=128, scale="f16")`, or a preset such as "mxfp4".

    `block` is None for one scale, a length along the last axis, or lengths along the last axes, among which None
    is the whole axis. `str` gives a form that is taken back: "q4s,block=128,scale=f16".
    """

    value: str
    block: Block = None
    _: KW_ONLY
    # Unless a preset says otherwise, these are "f32" and "u32".
    scale: Any = None
    store: str | None = None
    # True for an integer, or the name of a float type.
    zero_point: bool | str = False
    # Whether one f32 multiplies all the blocks' scales, to bring them into their type's range; "row" for one a row.
    tensor_scale: bool | str | None = None
    # Whether an array says which block each column is in, as GPTQ's `g_idx` does.
    act_order: bool = False

    def __post_init__(self) -> None:
        name, written = _parse(self.value)
        given = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        given = {key: item for key, item in given.items() if item is not getattr(QuantScheme, key)}
        if twice := written.keys() & given.keys():
            raise InvalidConfigError(f"`{min(twice)}` is given both in {self.value!r} and as an argument")
        if name not in VALUES and name not in PRESETS:
            known = ", ".join(VALUES | PRESETS)
            raise InvalidConfigError(f"{name!r} is not a kind of quantized value or a preset; choose from {known}")
        chosen = {"value": name} | _DEFAULTS | PRESETS.get(name, {}) | written | given
        chosen |= {"block": _canonical(chosen["block"]), "scale": _scale_name(chosen["scale"])}
        for key, item in chosen.items():
            object.__setattr__(self, key, item)
        self._check()

    def _check(self) -> None:
        if self.store not in ("u32", "native"):
            raise InvalidConfigError(f'store must be "u32" or "native", not {self.store!r}')
        for flag, factors in _FLAGS.items():
            if not isinstance(given := getattr(self, flag), bool | str) or given not in (False, *factors):
                others = "".join(f", or {each!r}" for each in factors if each is not True)
                raise InvalidConfigError(f"{flag} is True or False{others}; `from_parts` takes the arrays")
        lengths = [each for each in _as_sequence(self.block) if each != 1]
        if self.value in FIXED:
            options = (lengths, self.scale, self.store, any(getattr(self, flag) for flag in _FLAGS))
            if options != ([FIXED[self.value].block], "f16", "u32", False):
                raise InvalidConfigError(f"{self.value} has a block length, scales and offsets of its own")
            return
        values = VALUES[self.value]
        if (values.float or values.table) and self.zero_point:
            raise InvalidConfigError(f"zero points are for integer values, not {self.value}")
        if self.store == "native" and values.bits < 8 and not values.float:
            raise InvalidConfigError(f'{self.value} has no native type; use store="u32"')
        if self.act_order and (len(lengths) != 1 or lengths[0] is None):
            raise InvalidConfigError("act_order needs blocks of a given length, along one axis")

    def _options(self) -> dict[str, Any]:
        """Those that its value alone does not imply."""
        implied = _DEFAULTS | PRESETS.get(self.value, {})
        options = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return {key: item for key, item in options.items() if item != implied[key]}

    def __repr__(self) -> str:
        options = (f"{key}={item!r}" for key, item in self._options().items())
        return f"QuantScheme({', '.join([repr(self.value), *options])})"

    def __str__(self) -> str:
        options = self._options()
        if isinstance(self.block, tuple):
            options["block"] = "x".join(str(each or "all") for each in self.block)
        return ",".join([self.value, *(key if item is True else f"{key}={item}" for key, item in options.items())])


def _parse(text: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(text, str):
        raise InvalidConfigError(f'a scheme starts with a name such as "q4s", not {text!r}')
    name, *settings = re.split(r"[\s,]+", re.sub(r"\s*([=×])\s*", r"\1", text.lower()).strip(" \t\r\n,"))
    options: dict[str, Any] = {}
    for setting in settings:
        key, _, item = setting.replace("-", "_").partition("=")
        if key in options:
            raise InvalidConfigError(f"{text!r} gives `{key}` twice")
        if key in _FLAGS and item in ("", "true", "false"):
            options[key] = item != "false"
        elif key == "block" and re.fullmatch(r"(\d{1,9}|all)([x×](\d{1,9}|all))*|none", item):
            lengths = () if item == "none" else re.split("[x×]", item)
            options[key] = tuple(None if each == "all" else int(each) for each in lengths) or None
        elif key in ("scale", "store") or item in _FLAGS.get(key, ()):
            options[key] = item
        else:
            raise InvalidConfigError(
                f"cannot read {setting!r} in {text!r}; a scheme reads like q4s,block=128,scale=f16,zero_point, "
                "and a block like 32, 128x128 or 1xall"
            )
    return name, options


def _canonical(block: Any) -> Block:
    """Without the leading ones, which are implied."""
    if block is None:
        return None
    try:
        lengths = [each if each is None else operator.index(each) for each in _as_sequence(block)]
    except TypeError:
        lengths = []
    if not lengths or not all(each is None or 1 <= each <= _LONGEST_BLOCK for each in lengths):
        raise InvalidConfigError(f"block must be None, a length from 1 to 2^24, or a tuple of those, not {block!r}")
    while len(lengths) > 1 and lengths[0] == 1:
        del lengths[0]
    return lengths[0] if len(lengths) == 1 and lengths[0] else tuple(lengths)


def _as_sequence(block: Any) -> Sequence[Any]:
    return block if isinstance(block, tuple | list) else [block]


def _scale_name(scale: object) -> str:
    try:
        name = scale if isinstance(scale, str) and scale in SCALES else as_dtype(scale).short_name
    except OperandTypeError:
        name = ""
    if name not in SCALES:
        raise InvalidConfigError(f"scale must be one of {', '.join(SCALES)}, not {scale!r}")
    return name


def as_scheme(scheme: QuantScheme | str) -> QuantScheme:
    return scheme if isinstance(scheme, QuantScheme) else QuantScheme(scheme)


def names_scheme(text: str) -> bool:
    """Whether it is meant as a scheme. "e4m3" and "e5m2" alone are element types."""
    name, *options = re.split(r"[\s,]+", text.strip().lower())
    return name in PRESETS or (name in VALUES and (bool(options) or name not in ("e4m3", "e5m2")))


def format_of(scheme: QuantScheme) -> Format:
    if scheme.value in FIXED:
        return FIXED[scheme.value]
    scales = Factor("scales", "scale", SCALES[scheme.scale])
    factors = (scales, *(each[given] for flag, each in _FLAGS.items() if (given := getattr(scheme, flag))))
    return Format(scheme.value, VALUES[scheme.value], factors, str(scheme.store))


def blocks_of(scheme: QuantScheme, shape: Sequence[int]) -> tuple[int, ...]:
    """A block's length along each axis of an array; 0 for the whole axis."""
    lengths = [0] * len(shape) if scheme.block is None else [each or 0 for each in _as_sequence(scheme.block)]
    if not shape or len(lengths) > len(shape):
        raise OperandValueError(f"an array of shape {tuple(shape)} has too few axes for {scheme!r}")
    return (*[1] * (len(shape) - len(lengths)), *lengths)


def scheme_of(format: Format, blocks: tuple[int, ...]) -> QuantScheme:
    """The inverse of `format_of` and `blocks_of`."""
    # With no block, a preset would have its own.
    block = tuple(each or None for each in blocks) if any(blocks) or format.name in PRESETS else None
    if format.block:
        return QuantScheme(format.name, block)
    flags: dict[str, Any] = {
        flag: next((given for given, factor in factors.items() if factor in format.factors), False)
        for flag, factors in _FLAGS.items()
    }
    return QuantScheme(format.name, block, scale=str(format.factors[0].format), store=format.store, **flags)
