"""Tiny models of each fused family, and ways to run them."""

import copy

import torch
from tiny import TOKENS, VOCAB
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from hf_lowbit import LowBitConfig, compat, quantize
from hf_lowbit.engine import remove_acceleration

SHAPE = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, head_dim=32)
TOKEN_IDS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=None)
HALF_SLIDING = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"])
EXPERTS = dict(num_local_experts=6, num_experts_per_tok=2)
FAMILIES = {
    "llama": dict(attention_bias=True, mlp_bias=True),
    "mistral": dict(sliding_window=4),
    "ministral": HALF_SLIDING,
    "qwen2": {},
    "qwen3": dict(head_dim=48),
    "phi3": dict(partial_rotary_factor=0.75),
    "smollm3": dict(no_rope_layers=[1, 0]),
    "granite": dict(residual_multiplier=0.3, attention_multiplier=0.1),
    "olmo": dict(clip_qkv=0.8),
    "olmo2": {},
    "olmo3": HALF_SLIDING,
    "gemma": {},
    "gemma2": dict(HALF_SLIDING, attn_logit_softcapping=1.0, query_pre_attn_scalar=16, attn_implementation="eager"),
    "gemma3_text": dict(HALF_SLIDING, query_pre_attn_scalar=16),
    "gemma4_text": dict(
        num_hidden_layers=6,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"] * 3,
        num_kv_shared_layers=2,
        global_head_dim=64,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=VOCAB,
    ),
    "gpt2": dict(head_dim=16, scale_attn_by_inverse_layer_idx=True),
    "mixtral": EXPERTS,
    "qwen3_moe": dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, mlp_only_layers=[0]),
    "granitemoe": dict(EXPERTS, residual_multiplier=0.3),
    "gpt_oss": dict(EXPERTS, **HALF_SLIDING, swiglu_limit=1.0),
    "lfm2": dict(layer_types=["conv", "full_attention"], conv_bias=True, block_auto_adjust_ff_dim=False),
    "qwen3_5_text": dict(
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=24,
        linear_value_head_dim=48,
    ),
}
FAMILIES["qwen3_5_moe_text"] = FAMILIES["qwen3_5_text"] | dict(
    num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32
)


def unevenly(model):
    """With uneven norms and biases, so that a mistake in any of them shows in the logits."""
    for tensor in (*model.parameters(), *(b for name, b in model.named_buffers() if name.endswith("layer_scalar"))):
        if tensor.ndim == 1:
            tensor.data += torch.empty_like(tensor).uniform_(-0.3, 0.3)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.uniform_(-0.3, 0.3)
    return model.eval()


def packed(family="qwen2", dtype="float32", int8=False, kv_bits="auto", codebook="grid", **fields):
    torch.manual_seed(0)
    fields = {"num_hidden_layers": 2, "initializer_range": 0.1} | SHAPE | TOKEN_IDS | FAMILIES[family] | fields
    implementation = fields.pop("attn_implementation", None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields), attn_implementation=implementation)
    return quantize(
        unevenly(model), LowBitConfig(compute_dtype=dtype, int8_activations=int8, kv_bits=kv_bits, codebook=codebook)
    )


def stock(model):
    model = copy.deepcopy(model)
    remove_acceleration(model)
    return model


@torch.no_grad()
def in_steps(model, tokens=TOKENS, sizes=(4, 1, 3, 1), cache=None):
    given = {compat.CACHE_ARGUMENT: DynamicCache(config=model.config) if cache is None else cache}
    return torch.cat([model(part, **given).logits.float() for part in tokens.split(list(sizes), 1)], 1)
