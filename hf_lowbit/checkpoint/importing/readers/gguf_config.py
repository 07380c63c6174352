"""A GGUF file's keys as a Transformers config. Each means what llama.cpp makes of it, whatever its name suggests.

A key that llama.cpp does not read for these architectures has no effect here either, as with `rope.scaling.yarn_*`.
"""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from hf_lowbit.planning.recipe.skeleton import check_limits

MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
DEFAULT_ROPE_BASE = 10_000.0
GEMMA_27B_LAYERS = 62
GEMMA_WINDOW_PERIOD = 6
HEAD_SIZES = (
    "attention.value_length",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count",
    "rope.dimension_count_swa",
)


class Keys:
    """Those of one architecture, without its prefix."""

    def __init__(self, architecture: str, fields: dict[str, Any]) -> None:
        self.architecture, self.fields = architecture, fields

    def get(self, key: str, default: Any = None) -> Any:
        """Required unless it has a default. A list that says the same of every layer is that one value."""
        name = f"{self.architecture}.{key}"
        value = self.fields[name] if default is None else self.fields.get(name, default)
        return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value

    def refusal(self, key: str, reason: str) -> ValueError:
        return ValueError(f"its {self.architecture}.{key} is {self.get(key)!r:.80}, {reason}")

    def count(self, key: str, default: int | None = None) -> int:
        """0 is allowed where it is the default, which stands for none."""
        value = self.get(key, default)
        if type(value) is not int or not (value > 0 or value == default):
            raise self.refusal(key, "where one positive integer is expected")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """As `count`."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not (0 < value < math.inf or value == default):
            raise self.refusal(key, "where a positive number is expected")
        return float(value)

    def require(self, key: str, *supported: Any) -> None:
        """For what llama.cpp follows and the Transformers model cannot."""
        if self.get(key, supported[0]) not in supported:
            raise self.refusal(key, f"and Transformers can run this model only with {supported[0]!r}")


def _llama3_rope(divisors: Tensor, theta: float, head_dim: int) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Every Llama 3 release differs in the largest alone."""
    factor, low, high, context = float(divisors.max()), 1.0, 4.0, 8192
    turns = context / (2 * math.pi) * theta ** -(torch.arange(0, head_dim, 2) / head_dim)
    blend = ((turns - low) / (high - low)).clamp(0, 1)
    expected = 1 / ((1 - blend) / factor + blend)
    if factor < 1 or divisors.shape != expected.shape or not torch.allclose(divisors, expected, rtol=1e-3):
        raise ValueError("its rope_freqs are not those of Llama 3, and Transformers has no setting for them")
    bounds = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": context}
    return {"rope_type": "llama3", "factor": factor, **bounds}


def _rope(keys: Keys) -> dict[str, Any]:
    """A factor with no type is linear, and one of 0 is none."""
    rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", DEFAULT_ROPE_BASE)}
    if (kind := keys.get("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "and what can be read is 'none', 'linear' or 'yarn'")
    is_stated = f"{keys.architecture}.rope.scaling.factor" in keys.fields
    factor_key = "rope.scaling.factor" if is_stated else "rope.scale_linear"
    factor = 1.0 if kind == "none" else keys.number(factor_key, 0) or 1.0
    if kind != "yarn" or factor == 1:
        keys.require("rope.scaling.attn_factor", 1)
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    if factor < 1:
        raise keys.refusal(factor_key, "where YaRN needs at least 1")
    context = keys.count("rope.scaling.original_context_length", 0) or keys.count("context_length")
    # Transformers' setting replaces YaRN's own magnitude, and llama.cpp's multiplies it.
    magnitude = (1 + 0.1 * math.log(factor)) * keys.number("rope.scaling.attn_factor", 1)
    yarn = {"factor": factor, "original_max_position_embeddings": context, "attention_factor": magnitude}
    return rope | {"rope_type": "yarn"} | yarn


def _experts(keys: Keys) -> dict[str, Any]:
    experts, used = keys.count("expert_count"), keys.count("expert_used_count")
    if used > experts:
        raise keys.refusal("expert_used_count", f"but it has {experts} experts")
    keys.require("expert_group_count", 1, 0)
    config = {"num_local_experts": experts, "num_experts_per_tok": used}
    if keys.architecture == "llama":
        return config | {"model_type": "mixtral"}
    width = keys.count("expert_feed_forward_length", 0) or keys.count("feed_forward_length") // used
    return config | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _windowed_layers(keys: Keys, layers: int) -> list[bool]:
    """The pattern is a flag for each layer, or the period of the layers that see everything, with 0 for none."""
    key = "attention.sliding_window_pattern"
    pattern = keys.fields.get(f"{keys.architecture}.{key}", GEMMA_WINDOW_PERIOD)
    if type(pattern) is int and pattern >= 0:
        return [pattern == 0 or (layer + 1) % pattern > 0 for layer in range(layers)]
    if not isinstance(pattern, tuple) or len(pattern) != layers:
        raise keys.refusal(key, f"where a period or a flag for each of {layers} layers is expected")
    return [bool(flag) for flag in pattern]


def _gemma(keys: Keys, config: dict[str, Any]) -> dict[str, Any]:
    layers, window = config["num_hidden_layers"], keys.count("attention.sliding_window", 0)
    windowed = _windowed_layers(keys, layers) if window else [False] * layers
    if any(windowed):
        keys.require("rope.scaling.attn_factor", 1)  # it would reach these layers too, which have no YaRN
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", DEFAULT_ROPE_BASE)}
    # No key holds the scale of the queries, and llama.cpp too goes by the number of layers.
    is_27b = layers == GEMMA_27B_LAYERS
    return {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in windowed],
        "sliding_window": window or config["max_position_embeddings"],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def config_fields(keys: Keys, tensors: Container[str], vocabulary: int, rope_divisors: Tensor | None) -> dict[str, Any]:
    """Transformers' own reading of these keys leaves out the rotary scaling of Llama 3 and Gemma 3."""
    if "prism.hadamard.version" in keys.fields:
        raise ValueError("its prism.hadamard keys ask for rotations of the activations, which cannot be run")
    keys.require("attention.causal", True)
    keys.require("nextn_predict_layers", 0)
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim, shared_heads = (
        keys.count("attention.key_length", width // heads),
        keys.count("attention.head_count_kv", heads),
    )
    if heads % shared_heads:
        raise keys.refusal("attention.head_count_kv", f"which does not divide its {heads} heads")
    for key in HEAD_SIZES:
        keys.require(key, head_dim)
    rope = _rope(keys)
    if rope_divisors is not None:
        if rope["rope_type"] != "default":
            raise ValueError("it has both rope_freqs and a rope.scaling.factor, and Transformers takes only one")
        rope |= _llama3_rope(rope_divisors, rope["rope_theta"], head_dim)
    config = {
        "model_type": MODEL_TYPES[keys.architecture],
        "dtype": "float32",  # that of its norms and biases
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    check_limits(config)
    if keys.architecture == "gemma3":
        return config | _gemma(keys, config)
    has_experts = keys.architecture == "qwen3moe" or (keys.architecture == "llama" and keys.count("expert_count", 0))
    return config | _experts(keys) if has_experts else config
