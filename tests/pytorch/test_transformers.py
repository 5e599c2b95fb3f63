"""Whole models through Transformers, PEFT and accelerate. PyTorch on the same rounded weights is the oracle."""

import contextlib
import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from models import KINDS, TOKENS, assert_same_logits, logits, schemes, tiny, transformers, with_weights_of
from tensors import cmt, on_loopback, torch
from typer.testing import CliRunner

import coopmat as cm
from coopmat.cli import app

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(stay dense|loaded dense|as it was)")]

Q = "q4_0"


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_converted_saved_and_loaded(kind, tmp_path, where):
    dense = tiny(kind)
    dense.save_pretrained(tmp_path / "dense")
    model = cmt.convert(copy.deepcopy(dense).to(where), Q)
    assert_same_logits(model, with_weights_of(model, dense).to(where))
    for row in cmt.summary(model):
        assert row.scheme or row.nbytes <= 4 * 2048 or "embedding" in row.reason, row
    assert model.get_memory_footprint(False) == sum(row.nbytes for row in cmt.summary(model))

    model.save_pretrained(tmp_path / "saved", max_shard_size="8KB")
    command = ["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--scheme", Q]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    load = type(dense).from_pretrained
    for other in (
        load(tmp_path / "saved"),
        load(tmp_path / "dense", quantization_config=cmt.CoopmatConfig(Q)),
        cmt.from_pretrained(tmp_path / "command"),
        pickle.loads(pickle.dumps(model)) if kind in ("gpt2", "mixtral") else copy.deepcopy(model),
    ):
        assert schemes(other) == schemes(model)
        assert_same_logits(other.to(where), model)
    assert {name for name, each in cm.load(tmp_path / "saved").items() if isinstance(each, cm.QuantArray)} == set(
        schemes(model)
    )


def test_without_coopmat_a_folder_fails_and_with_it_imported_first_it_loads(tmp_path):
    cmt.convert(tiny("llama").model, Q).save_pretrained(tmp_path)
    script = f"""if True:
        import sys, coopmat.torch
        assert "transformers" not in sys.modules
        import transformers
        assert transformers.AutoModel.from_pretrained({str(tmp_path)!r}).layers[0].mlp.up_proj.weight.scheme
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    script = f"import transformers; transformers.AutoModel.from_pretrained({str(tmp_path)!r})"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert failed.returncode and "import coopmat.torch" in failed.stderr.splitlines()[-1]


def test_tied_embeddings_are_quantized_and_stored_once(tmp_path):
    (dense := tiny("llama")).save_pretrained(tmp_path / "dense")
    config = cmt.CoopmatConfig(Q, embeddings=Q, keep_dense=["*.0.mlp"])
    model = cmt.from_pretrained(tmp_path / "dense", quantization_config=config)
    assert_same_logits(model, with_weights_of(model, dense))
    assert "dense: named in keep_dense" in str(cmt.summary(model))
    model.save_pretrained(tmp_path / "saved")
    assert "lm_head.weight" not in cm.load(tmp_path / "saved")
    other = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert other.lm_head.weight is other.model.embed_tokens.weight and schemes(other) == schemes(model)
    assert torch.equal(other.generate(TOKENS, max_new_tokens=2), model.generate(TOKENS, max_new_tokens=2))


def test_a_model_with_no_quantized_weights_is_an_ordinary_one(tmp_path):
    (dense := tiny("llama")).save_pretrained(tmp_path / "dense")
    quantized = cmt.from_pretrained(tmp_path / "dense", Q)
    for model, expected in ((cmt.from_pretrained(tmp_path / "dense"), dense), (quantized, logits(quantized))):
        (model.dequantize() if model is quantized else model).float().save_pretrained(tmp_path / "saved")
        assert "coopmat" not in (tmp_path / "saved" / "config.json").read_text() and not schemes(model)
        assert_same_logits(model, expected)


def test_experts_with_scales_of_their_own_are_joined_without_rounding(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "dense")
    CliRunner().invoke(app, ["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--scheme", "nvfp4"])
    stack, file = (
        cmt.from_pretrained(tmp_path / "out").model.layers[1].mlp.experts.gate_up_proj,
        cm.load(tmp_path / "out"),
    )
    assert stack.scheme == cm.QuantScheme("nvfp4", tensor_scale="row")
    assert (stack.numpy()[2, 128:] == file["model.layers.1.block_sparse_moe.experts.2.w3.weight"].numpy()).all()


def test_shards_load_through_transformers_and_accelerate(tmp_path):
    model = cmt.convert(tiny("gpt_neox"), Q)
    model.save_pretrained(tmp_path / "saved", max_shard_size="2KB")
    transformers.trainer_utils.load_sharded_checkpoint(
        other := cmt.convert(tiny("gpt_neox", seed=1), Q), tmp_path / "saved"
    )
    assert_same_logits(other, model)
    offloaded = {name: "disk" if name.endswith("layers") else "cpu" for name, _ in model.gpt_neox.named_children()}
    offloaded = {f"gpt_neox.{name}": each for name, each in offloaded.items()} | {"lm_head": "cpu", "embed_out": "cpu"}
    offloaded = {name: each for name, each in offloaded.items() if name in dict(model.named_modules())}
    for number, device_map in enumerate([None, "auto", offloaded]):
        with accelerate.init_empty_weights() if device_map else contextlib.nullcontext():
            other = cmt.convert(tiny("gpt_neox", seed=1), Q)
        folder = tmp_path / f"offloaded{number}"
        other = accelerate.load_checkpoint_and_dispatch(
            other, str(tmp_path / "saved"), device_map, offload_folder=folder
        )
        assert_same_logits(other, model)
    assert_same_logits(accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu")), model)

    tiny("gpt_neox").save_pretrained(tmp_path / "dense")
    for name, scheme in (("saved", None), ("dense", Q)):
        other = cmt.from_pretrained(
            tmp_path / name, scheme, device_map=offloaded, offload_folder=tmp_path / f"{name}-disk"
        )
        assert other.gpt_neox.layers[0].mlp.dense_h_to_4h.weight.is_meta
        assert_same_logits(other, model)
    other.save_pretrained(tmp_path / "again")
    assert_same_logits(cmt.from_pretrained(tmp_path / "again"), model)


def test_a_missing_shard_or_an_unknown_method_is_named(tmp_path):
    cmt.convert(tiny("llama"), Q).save_pretrained(tmp_path, max_shard_size="20KB")
    (shard := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(cm.FileError, match=f"{shard.name}: it is missing"):
        cmt.from_pretrained(tmp_path)
    (path := tmp_path / "config.json").write_text(path.read_text().replace('"coopmat"', '"hqq"'))
    with pytest.raises(cm.FileError, match="'hqq' is not supported"):
        cmt.from_pretrained(tmp_path)


def test_t5_keeps_its_sums_in_f32(tmp_path):
    dense = tiny("t5")
    block = dense.encoder.block[0].layer[1].DenseReluDense
    block.wi.weight.data.fill_(1), block.wo.weight.data.fill_(14)
    dense.save_pretrained(tmp_path)
    loaded = type(dense).from_pretrained(tmp_path, dtype=torch.float16)
    for model in (
        cmt.convert(loaded, "q4s,block=32"),
        cmt.from_pretrained(tmp_path, "q4s,block=32", dtype=torch.float16),
    ):
        result = model.encoder.block[0].layer[1].DenseReluDense(torch.ones(1, 64, dtype=torch.float16))
        assert result.unique().tolist() == [114688]


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("llama", {"use_dora": True}), ("gpt2", {"fan_in_fan_out": True})]
)
@pytest.mark.parametrize("converts_first", [True, False])
def test_adapters_train_and_merge(kind, options, converts_first):
    config, dense = peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear", **options), tiny(kind)
    model = peft.get_peft_model(cmt.convert(dense, "q8_0") if converts_first else dense, config)
    model = model if converts_first else cmt.convert(model, "q8_0")
    model(TOKENS, labels=TOKENS).loss.backward()
    adapters = [each for name, each in model.named_parameters() if "lora_" in name]
    assert adapters and all(each.grad.any() for each in adapters) and len(schemes(model)) >= 8
    before = logits(model.eval())
    with model.disable_adapter():
        effect = (logits(model) - before).norm()
    with pytest.warns(UserWarning, match="are rounded"):
        merged = model.merge_and_unload()
    assert len(schemes(merged)) >= 8 and (logits(merged) - before).norm() < 0.1 * effect


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_calibration_reaches_conv1d_and_experts(kind):
    dense, samples = tiny(kind), torch.randint(3, 64, (8, 4, 32))
    models = [cmt.convert(copy.deepcopy(dense), Q, method="search", calibration=each) for each in (None, samples)]
    with torch.no_grad():
        plain, calibrated = ((each(samples[0]).logits - dense(samples[0]).logits).abs().median() for each in models)
    assert calibrated < 0.9 * plain


@pytest.mark.parametrize("kind", ["gpt2", "falcon"])
def test_layers_that_keep_their_class_compile(kind):
    model = cmt.convert(tiny(kind, num_hidden_layers=1), Q, embeddings=Q)
    with torch.no_grad():
        assert_same_logits(
            torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS, use_cache=False).logits, model
        )


def test_a_gptq_checkpoint_runs_as_it_is(tmp_path):
    """With act-order in the attention's layers, and experts that Transformers joins."""
    (dense := tiny("qwen3_moe")).save_pretrained(tmp_path / "dense")
    state, packed = safetensors.load_file(tmp_path / "dense" / "model.safetensors"), {}
    for name in [each for each in state if each.endswith("proj.weight")]:
        rows, columns = state[name].shape
        groups = (torch.randperm(columns) if "attn" in name else torch.arange(columns)).int() // 32
        codes, zeros = torch.randint(16, (columns, rows)), torch.randint(6, 10, (columns // 32, rows))
        scales, shifts = (torch.rand(zeros.shape) / 40).half(), torch.arange(0, 32, 4)
        state[name] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        qweight, qzeros = (
            (codes.view(-1, 8, rows) << shifts[:, None]).sum(1),
            (zeros.view(len(zeros), -1, 8) - 1 << shifts).sum(2),
        )
        parts = {"qweight": qweight.int(), "qzeros": qzeros.int(), "scales": scales, "g_idx": groups}
        packed |= {name.replace("weight", kind): each for kind, each in parts.items()}
    safetensors.save_file(state, tmp_path / "dense" / "model.safetensors")
    dense.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    dense.config.save_pretrained(tmp_path / "gptq")
    others = {name: each for name, each in state.items() if not name.endswith("proj.weight")}
    safetensors.save_file(others | packed, tmp_path / "gptq" / "model.safetensors")
    model, expected = cmt.from_pretrained(tmp_path / "gptq"), logits(type(dense).from_pretrained(tmp_path / "dense"))
    assert len(schemes(model)) == 12
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(type(dense).from_pretrained(tmp_path / "saved"), expected)
    for tensors, message in [
        (packed, "lacks"),
        (others | packed | {"model.act.scales": scales.clone()}, "cannot apply"),
    ]:
        safetensors.save_file(tensors, tmp_path / "gptq" / "model.safetensors")
        with pytest.raises(cm.FileError, match=message):
            cmt.from_pretrained(tmp_path / "gptq")


@pytest.mark.parametrize(("kind", "architecture"), [("llama", "LLAMA"), ("gpt2", "GPT2"), ("qwen3_moe", "QWEN3MOE")])
def test_a_gguf_file_gives_what_transformers_decodes_it_to(kind, architecture, tmp_path):
    dense, names = tiny(kind), gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 2)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture.lower())
    sizes = {"block_count": 2, "embedding_length": 64, "head_count": 4, "context_length": 64, "vocab_size": 64}
    sizes |= {"feed_forward_length": 256} if kind == "gpt2" else {"feed_forward_length": 128, "head_count_kv": 2}
    sizes |= (
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64, "key_length": 16}
        if "moe" in kind
        else {}
    )
    for key, size in sizes.items():
        getattr(writer, f"add_{key}")(size)
    writer.add_token_list([str(each) for each in range(64)])
    for name, weight in dense.named_parameters():
        pieces = {name: weight.T if kind == "gpt2" and ".c_" in name and weight.ndim == 2 else weight}
        if name.endswith("gate_up_proj"):
            pieces = dict(
                zip((name.replace("gate_up", each) for each in ("gate", "up")), weight.chunk(2, 1), strict=True)
            )
        for own, piece in pieces.items():
            own, data = (
                names.get_name(f"{own}.weight" if "experts" in own else own, (".weight", ".bias")),
                piece.detach().contiguous().numpy(),
            )
            stored = gguf.GGMLQuantizationType.Q4_0 if data.ndim > 1 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(own, gguf.quantize(data, stored), raw_dtype=stored)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    model = cmt.from_pretrained(tmp_path, gguf_file="model.gguf")
    assert all(row.scheme for row in cmt.summary(model) if len(row.shape) > 1)
    config = copy.deepcopy(model.config)
    del config.quantization_config
    assert_same_logits(model, type(model).from_pretrained(tmp_path, gguf_file="model.gguf", config=config))
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(cmt.from_pretrained(tmp_path / "saved"), model)


def test_a_model_loads_sharded_under_torchrun(tmp_path):
    for kind in ("llama", "qwen3_moe"):
        tiny(kind).save_pretrained(tmp_path / kind)
        cmt.convert(tiny(kind), Q).save_pretrained(tmp_path / f"{kind}-saved", max_shard_size="20KB")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    here = Path(__file__).parent
    environment = on_loopback() | {
        "PYTHONPATH": os.pathsep.join([str(here.parent), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run(
        [sys.executable, *torchrun, here / "sharded_models.py", tmp_path], check=True, env=environment, timeout=600
    )


def test_gpt_oss_runs_its_mxfp4_experts_and_passes_gradients_through_them(tmp_path):
    dense, path = tiny("gpt_oss"), tmp_path / "model.safetensors"
    dense.config.quantization_config = {"quant_method": "mxfp4"}
    dense.config.save_pretrained(tmp_path)
    state = dense.state_dict()
    for name in [each for each in state if each.endswith("_proj")]:
        array = cm.quantize((weight := state.pop(name)).mT, "mxfp4")
        weight.copy_(torch.from_numpy(array.numpy()).mT)
        codes, scales, *_ = array.parts(packed=True)
        state |= {f"{name}_blocks": codes.reshape(*scales.shape, 16), f"{name}_scales": scales.view("u1")}
    cm.save(path, state)
    model = cmt.from_pretrained(tmp_path)
    assert set(schemes(model).values()) == {cm.QuantScheme("mxfp4")} and len(schemes(model)) == 4
    assert_same_logits(model, dense)
    ours, theirs = (
        torch.autograd.grad(each(TOKENS, labels=TOKENS).loss, each.model.embed_tokens.weight) for each in (model, dense)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    model.load_state_dict(tiny("gpt_oss", seed=1).state_dict())
    assert not schemes(model)
    assert_same_logits(model, tiny("gpt_oss", seed=1))


def test_a_quantized_file_opens_in_a_model_whose_weights_run_the_other_way(tmp_path):
    (dense := tiny("gpt2")).save_pretrained(tmp_path / "dense")
    dense.config.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    CliRunner().invoke(app, ["quantize", str(tmp_path / "dense" / path.name), str(path), "--scheme", Q])
    dense.load_state_dict({name: torch.from_numpy(each.numpy()) for name, each in cm.load(path).items()}, strict=False)
    (converted := cmt.convert(tiny("gpt2", seed=1), Q)).load_state_dict(cm.load(path), strict=False)
    for model in (converted, cmt.from_pretrained(tmp_path)):
        assert_same_logits(model, dense)


def test_experts_do_not_compile_once_they_are_warm(monkeypatch):
    model = cmt.convert(tiny("mixtral"), Q)
    cmt.warm_up(model)
    monkeypatch.setattr(type(cm.device("cpu")), "_load", None)
    with torch.no_grad():
        for batch, length in [(1, 1), (1, 3), (2, 17), (40, 31)]:
            assert model(torch.randint(3, 64, (batch, length))).logits.isfinite().all()
