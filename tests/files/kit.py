"""Makes, damages and compares files, without the library's help."""

import json

import gguf
import numpy as np

import coopmat as cm

Kind = gguf.GGMLQuantizationType
# Where in a block each f16 lies.
HALVES = {
    "Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2],
    "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": [], "NVFP4": [], "Q2_K": [80, 82], "Q3_K": [108],
    "TQ1_0": [52], "TQ2_0": [64], "IQ4_NL": [0], "IQ4_XS": [0], "IQ3_S": [0], "IQ3_XXS": [0],
    "IQ2_S": [0], "IQ2_XS": [0], "IQ2_XXS": [0], "IQ1_S": [0], "IQ1_M": [],
}  # fmt: skip


def assert_same(found, expected):
    """Bit for bit."""
    found = found.numpy() if isinstance(found, cm.Array | cm.QuantArray) else found
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def split(path):
    """A safetensors file's header and data."""
    data = path.read_bytes()
    stop = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:stop]), data[stop:]


def join(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def random_blocks(name, shape, *, tame=False):
    """Random bytes, but for finite scales: of any size, or if `tame`, of like size."""
    generator = np.random.default_rng([Kind[name], *shape])
    weights, length = gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = generator.integers(0, 256, (*shape[:-1], shape[-1] // weights, length), np.uint8)
    for start in HALVES.get(name, ()):
        high = blocks[..., start + 1]
        high[...] = high & 0x87 | 0x18 if tame else np.where(high & 0x7C == 0x7C, high & 0x83, high)
    if name == "IQ1_M":  # whose f16 is spread over the top bits of its last four words
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x10 if tame else blocks[..., 55] & 0xBF
    if name == "NVFP4":
        blocks[..., :4] &= 0x7F
    if name == "MXFP4":
        blocks[..., 0] = 124 + blocks[..., 0] % 4 if tame else blocks[..., 0] % 253
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * length), Kind[name]


def write_gguf(path, tensors, describe=lambda writer: None, **options):
    """Each tensor is an array, or bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    describe(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
