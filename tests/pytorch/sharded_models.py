"""What each rank of `test_a_model_loads_sharded_under_torchrun` runs."""

import sys
import warnings
from pathlib import Path

from models import TOKENS, assert_same_logits, schemes
from tensors import cmt, torch
from transformers.distributed import DistributedConfig

warnings.filterwarnings("error", ".*loaded dense")
folder = Path(sys.argv[1])
packed = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
}
packed["model.layers.*.mlp.experts"] = "moe_tp_experts"
for name, scheme, options in [
    ("llama-saved", None, {}),
    ("llama", "q4f,block=32,scale=f16,tensor_scale", {}),
    ("qwen3_moe-saved", None, {"ep_size": 2}),
    ("qwen3_moe", "q4_0", {"ep_size": 2}),
    ("qwen3_moe-saved", None, {"tp_plan": packed}),
]:
    whole = cmt.from_pretrained(folder / name, scheme)
    model = cmt.from_pretrained(folder / name, scheme, distributed_config=DistributedConfig(tp_size=2, **options))
    assert schemes(model) == schemes(whole)
    for own, other in zip(cmt.summary(model), cmt.summary(whole), strict=True):
        assert own.nbytes < other.nbytes or not own.scheme or ".mlp." not in own.name, own
    assert_same_logits(model, whole)
    assert_same_logits(model(TOKENS).logits.detach(), whole)
    model.save_pretrained(folder / "gathered")
    assert_same_logits(cmt.from_pretrained(folder / "gathered"), whole)
    torch.distributed.barrier()
torch.distributed.destroy_process_group()
