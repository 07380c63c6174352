"""Tiny random models, and comparisons, for tests of every layer."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_lowbit import LowBitConfig

VOCAB = 211
TOKENS = torch.randint(3, VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))
GROUPED_HEADS = dict(hidden_size=96, intermediate_size=200, num_attention_heads=4, num_key_value_heads=2, head_dim=32)
SMALL = {
    "llama": dict(hidden_size=96, intermediate_size=200, num_attention_heads=4, num_key_value_heads=2),
    "mistral": dict(GROUPED_HEADS, sliding_window=None),
    "qwen2": GROUPED_HEADS,
    "qwen3": GROUPED_HEADS,
    "olmo": dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, eos_token_id=2),
    "gpt2": dict(n_embd=64, n_head=4, n_positions=64, bos_token_id=1, eos_token_id=2),
    "mixtral": dict(
        hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4
    ),
}


def tiny_model(model_type="llama", **fields):
    """A float32 causal LM with non-zero biases."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, **{"vocab_size": VOCAB, "num_hidden_layers": 2} | SMALL[model_type] | fields
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.05)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def load(folder, auto=AutoModelForCausalLM, **fields):
    """Quantizes while loading, or opens a packed checkpoint, in float32."""
    return auto.from_pretrained(folder, quantization_config=LowBitConfig(**{"compute_dtype": "float32"} | fields))


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens).logits.float()


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
