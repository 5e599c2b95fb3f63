"""Other tools' checkpoints, packed one code at a time as their layouts say. The slow tests use their own packers."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from files.kit import assert_same

import coopmat as cm

N, K, GROUP = 32, 96, 32


@pytest.fixture
def loaded(tmp_path):
    def load(tensors, **quantization):
        """From two shards, between which each layer is split."""
        names = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
        for file in set(names.values()):
            own = {name: np.array(each, order="C") for name, each in tensors.items() if names[name] == file}
            safetensors.numpy.save_file(own, tmp_path / file)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
        return cm.load(tmp_path)

    return load


def words(fields, bits):
    """Each row's fields end to end, the first in the lowest bits of the first word."""
    numbers = [sum(int(each) << bits * place for place, each in enumerate(row)) for row in fields]
    return np.stack([np.frombuffer(each.to_bytes(fields.shape[1] * bits // 8, "little"), np.int32) for each in numbers])


def unsigned_layer(bits, groups):
    generator, count = np.random.default_rng(bits), groups.max() + 1
    codes, zeros = (generator.integers(0, 1 << bits, shape) for shape in ((N, K), (N, count)))
    scales = generator.uniform(0.01, 0.1, (N, count)).astype(np.float16)
    return codes, zeros, scales, (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]


def gptq_tensors(bits, groups, less=1):
    codes, zeros, scales, weights = unsigned_layer(bits, groups)
    packed = {"qweight": words(codes, bits).T, "qzeros": words((zeros.T - less) % (1 << bits), bits)}
    return {f"up.{kind}": each for kind, each in (packed | {"scales": scales.T, "g_idx": groups}).items()}, weights


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("layout", "order"), [("gptq", "plain"), ("gptq_v2", "act"), ("gptq", "one group")])
def test_gptq(loaded, bits, layout, order):
    groups = np.arange(K, dtype=np.int32) // (K if order == "one group" else GROUP)
    groups = np.random.default_rng(0).permutation(groups) if order == "act" else groups
    tensors, weights = gptq_tensors(bits, groups, less=layout == "gptq")
    options = {"bits": bits, "group_size": -1 if order == "one group" else GROUP, "checkpoint_format": layout}
    file = loaded(tensors | {"up.bias": np.ones(N, "f2")}, quant_method="gptq", **options)
    assert sorted(file) == ["up.bias", "up.weight"] and file["up.weight"].scheme.act_order == (order == "act")
    assert_same(file["up.weight"], weights)


def test_awq(loaded):
    codes, zeros, scales, weights = unsigned_layer(4, np.arange(K) // GROUP)
    qweight, qzeros = (
        words(each.T.reshape(-1, N // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, N), 4) for each in (codes, zeros)
    )
    tensors = {"up.qweight": qweight, "up.qzeros": qzeros, "up.scales": scales.T}
    assert_same(loaded(tensors, quant_method="awq", bits=4, group_size=GROUP, version="GEMM")["up.weight"], weights)


@pytest.mark.parametrize(("suffix", "block"), [("scale_inv", (20, 40)), ("scale", (1, K)), ("scale", (N, K))])
def test_fp8(loaded, suffix, block):
    generator = np.random.default_rng(0)
    codes = generator.standard_normal((N, K)).astype(ml_dtypes.float8_e4m3fn)
    scales = generator.uniform(1, 2, (-(-N // block[0]), -(-K // block[1]))).astype(np.float32)
    tensors = {"up.weight": codes, f"up.weight_{suffix}": scales.squeeze() if scales.size == 1 else scales}
    file = loaded(tensors | {"up.input_scale": np.ones(1)}, quant_method="fp8", weight_block_size=[20, 40])
    assert list(file) == ["up.weight"]
    assert_same(file["up.weight"], codes.astype(np.float32) * np.kron(scales, np.ones(block, np.float32))[:N, :K])


def test_gpt_oss_experts_come_as_the_model_has_them(loaded):
    generator = np.random.default_rng(0)
    blocks, scales = (
        generator.integers(0, 256, (2, N, 3, 16), np.uint8),
        generator.integers(120, 130, (2, N, 3), np.uint8),
    )
    values = np.stack([blocks & 15, blocks >> 4], -1).view(ml_dtypes.float4_e2m1fn).reshape(2, N, 3, 32)
    file = loaded({"down_proj_blocks": blocks, "down_proj_scales": scales}, quant_method="mxfp4")
    np.testing.assert_array_equal(
        file["down_proj"].numpy(),
        np.ldexp(values.astype("f4"), scales[..., None] - 127 * np.ones(1, int)).reshape(2, N, K).mT,
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"quant_method": "hqq"}, "method 'hqq' is not supported"),
        ({}, {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({}, {"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24'"),
        ({}, {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotates"),
        ({}, {"group_size": "32"}, "are not those of gptq"),
        ({"up.qzeros": None}, {}, "lacks the tensor 'up.qzeros'"),
        ({"up.scales": np.ones((3, 31), "f2")}, {}, r"'up.scales' is F16\[3, 31\]"),
        ({"up.scales": np.full((3, N), np.inf, "f2")}, {}, r"'up.weight': scales\[0, 0\] is inf"),
        ({"up.g_idx": np.full(K, 3, "i4")}, {}, "one of 3 blocks"),
    ],
)
def test_what_cannot_be_read_is_named(loaded, change, options, message):
    tensors = gptq_tensors(4, np.arange(K, dtype=np.int32) // GROUP)[0] | change
    with pytest.raises(cm.FileError, match=message):
        dict(
            loaded(
                {name: each for name, each in tensors.items() if each is not None}, **{"quant_method": "gptq"} | options
            )
        )


def test_a_folder_must_be_whole(loaded, tmp_path):
    assert list(loaded({"a": np.ones(2), "b": np.ones(3)})) == ["a", "b"]
    index, second = tmp_path / "model.safetensors.index.json", tmp_path / "model-00002-of-00002.safetensors"
    for spoil, message in [
        (lambda: cm.save(second, {"c": np.ones(1)}), "00002.safetensors: it lacks 'b'"),
        (lambda: cm.save(second, {"a": np.ones(1)}), "'a' is in an earlier file"),
        (second.unlink, "00002-of-00002.safetensors: it is missing"),
        (lambda: index.write_text('{"weight_map": {"a": "../a.safetensors"}}'), "outside its folder"),
        (lambda: index.write_text("{"), "index.json: it is not JSON"),
        (index.unlink, "00002-of-00002.safetensors: it is missing"),
    ]:
        spoil()
        with pytest.raises(cm.FileError, match=message):
            cm.load(tmp_path)


def as_arrays(state):
    import torch

    def array(tensor):
        dtype = cm.dtypes.as_dtype(tensor.dtype).numpy
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)

    return {f"up.{name}": array(each) for name, each in state.items() if each is not None}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("nested", "columns"), [(True, 1024), (False, 96)])
def test_bitsandbytes_own_packing(loaded, kind, nested, columns):
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    dense = torch.randn(N, columns, generator=torch.Generator().manual_seed(0))
    codes, state = functional.quantize_4bit(dense, quant_type=kind, compress_statistics=nested)
    tensors = as_arrays(
        {"weight": codes} | {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    )
    file = loaded(tensors, quant_method="bitsandbytes", load_in_4bit=True)
    assert list(file) == ["up.weight"]
    np.testing.assert_allclose(file["up.weight"].numpy(), functional.dequantize_4bit(codes, state), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"]
)
def test_compressed_tensors_own_packing(loaded, preset):
    torch, quantization = pytest.importorskip("torch"), pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module

    torch.manual_seed(0)
    layer, scheme = torch.nn.Linear(256, 160, bias=False), quantization.preset_name_to_scheme(preset, ["Linear"])
    quantization.initialize_module_for_quantization(layer, scheme)
    for name, each in layer.named_parameters():
        if name.endswith("zero_point"):
            each.data = torch.randint(-3, 4, each.shape).mul(not scheme.weights.symmetric).to(each.dtype)
        elif name != "weight":
            each.data = 2.0 ** torch.randint(-8, -5, each.shape) * (
                1 if "MX" in preset else 1.25 * (1 + 255 * ("global" in name))
            )
            each.data *= 4 if preset == "NVFP4" else 1
    compress_module(layer)
    file = loaded(
        as_arrays(layer.state_dict()),
        quant_method="compressed-tensors",
        config_groups={"group_0": scheme.model_dump(mode="json")},
    )
    assert list(file) == ["up.weight"]
    decompress_module(layer)
    expected = layer.weight.detach().float().numpy()
    assert len(np.unique(expected)) > 10
    np.testing.assert_allclose(
        file["up.weight"].numpy(), expected, rtol=2**-7 if "FP4" in preset or "MX" in preset else 0
    )


@pytest.mark.slow
def test_bitsandbytes_own_8_bits_and_transformers_mxfp4(loaded):
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    torch.manual_seed(0)
    codes, largest, _ = functional.int8_vectorwise_quant(torch.randn(N, K).half())
    file = loaded(as_arrays({"weight": codes, "SCB": largest}), load_in_8bit=True)
    np.testing.assert_allclose(file["up.weight"].numpy(), functional.int8_vectorwise_dequant(codes, largest), rtol=1e-6)
    blocks, scales = torch.randint(256, (2, N, 3, 16)).byte(), torch.randint(120, 130, (2, N, 3)).byte()
    file = loaded(as_arrays({"proj_blocks": blocks, "proj_scales": scales}), quant_method="mxfp4")
    expected = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors(blocks, scales)
    np.testing.assert_array_equal(file["up.proj"].numpy(), expected.float())
