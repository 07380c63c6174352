"""A GGUF file as a Transformers model: its config, its names, and the undoing of what llama.cpp's converter does."""

import math
import os
import re
from typing import Any

import torch
from huggingface_hub import HfFileSystem
from torch import Tensor
from transformers import GenerationConfig

from hf_lowbit.interop.readers.gguf_blocks import matrices
from hf_lowbit.interop.readers.gguf_file import Stored, read_header
from hf_lowbit.interop.readers.tensors import reading, setting
from hf_lowbit.interop.source import FLOAT_BITS, Entry, Matrix, Source, fused_experts
from hf_lowbit.recipe.skeleton import read_config

MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
GEMMA_MODULES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
"""llama.cpp stops at these by their text, so a file need not list them."""
GEMMA_27B_LAYERS = 62
YARN_SETTINGS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    **{f"yarn_{name}": name for name in ("beta_fast", "beta_slow", "truncate")},
}
NEUTRAL_SCALING = (("finetuned", False), ("finetuned", True), ("attn_factor", 1), ("yarn_ext_factor", 1))


def _vector(column: Matrix) -> Tensor:
    return column.floats(slice(0, column.shape[0]))[:, 0]


def _llama3_rope(divisors: Tensor, theta: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Every Llama 3 release differs in the largest alone."""
    factor, low, high, context = float(divisors.max()), 1.0, 4.0, 8192
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(divisors)) / len(divisors))
    blend = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - blend) / factor + blend), rtol=1e-3):
        raise ValueError("its rope_freqs are not those of Llama 3, and Transformers has no setting for them")
    bounds = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": context}
    return {"rope_type": "llama3", "factor": factor, **bounds}


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear, and one of 0 is none."""
    given = {key.removeprefix("rope.scaling."): value for key, value in own.items() if key.startswith("rope.scaling.")}
    kind, factor = given.pop("type", "linear"), given.pop("factor", own.get("rope.scale_linear"))
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary embedding has the unknown scaling {kind!r}")
    if kind == "none" or not factor or (kind, factor) == ("linear", 1):
        return {}
    if unknown := [
        key for key, value in given.items() if key not in YARN_SETTINGS and (key, value) not in NEUTRAL_SCALING
    ]:
        raise ValueError(f"Transformers has no setting for its rope.scaling.{unknown[0]}")
    yarn = {"original_context_length": own["context_length"]} | given if kind == "yarn" else {}
    return {"rope_type": kind, "factor": factor} | {
        YARN_SETTINGS[key]: yarn[key] for key in YARN_SETTINGS if key in yarn
    }


def _config(architecture: str, own: dict[str, Any], tensors: dict[str, Stored]) -> dict[str, Any]:
    """Transformers' own reading of these keys leaves out the rotary scaling of Llama 3 and Gemma 3."""
    width, heads = own["embedding_length"], own["attention.head_count"]
    head_dim = own.get("attention.key_length", width // heads)
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10_000.0)} | _rope_scaling(own)
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rotary embedding is partial")
    if (stored := tensors.pop("rope_freqs.weight", None)) is not None:
        rope |= _llama3_rope(_vector(matrices("rope_freqs", stored)[0]), rope["rope_theta"])
    config = {
        "model_type": MODEL_TYPES[architecture],
        "dtype": "float32",  # that of its norms and biases
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    if experts := own.get("expert_count"):
        config |= {"num_local_experts": experts, "num_experts_per_tok": own["expert_used_count"]}
        if architecture == "llama":
            config["model_type"] = "mixtral"
        else:
            config |= {"moe_intermediate_size": own["expert_feed_forward_length"], "norm_topk_prob": True}
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10_000.0)}
        config["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        config["sliding_window"] = own["attention.sliding_window"]
        # No key holds it, and llama.cpp too goes by the number of layers.
        config["query_pre_attn_scalar"] = width // heads if own["block_count"] == GEMMA_27B_LAYERS else head_dim
        config["final_logit_softcapping"] = own.get("final_logit_softcapping") or None
    return config


def _halves_from_pairs(rows: int, head_dim: int) -> Tensor:
    """llama.cpp rotates a head's neighbouring rows together, and Transformers its two halves."""
    return torch.arange(rows).view(-1, head_dim // 2, 2).mT.flatten()


def _entries(architecture: str, tensors: dict[str, Stored], head_dim: int) -> dict[str, Entry]:
    modules = MODULES | (GEMMA_MODULES if architecture == "gemma3" else {})
    entries: dict[str, Entry] = {}
    experts: dict[str, dict[str, list[Matrix]]] = {}
    for name, stored in tensors.items():
        parsed = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        block, module, attribute = parsed.groups() if parsed else (None, "", "")
        prefix, found = "" if block is None else f"model.layers.{block}.", matrices(name, stored)
        if architecture == "llama" and module in ("attn_q", "attn_k"):
            if head_dim % 2 or stored.shape[0] % head_dim:
                raise ValueError(f"{name} of {list(stored.shape)} does not hold heads of {head_dim}")
            found = matrices(name, stored, _halves_from_pairs(stored.shape[0], head_dim))
        if module in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps") and attribute == "weight":
            experts.setdefault(f"{prefix}mlp.experts", {})[module.split("_")[1]] = found
        elif module not in modules or len(stored.shape) > 2:
            raise ValueError(f"its tensor {name} is not one that a {architecture} model is known to have")
        elif len(stored.shape) == 1:
            added = int(architecture == "gemma3" and module.endswith("norm"))
            entries[f"{prefix}{modules[module]}.{attribute}"] = _vector(found[0]) - added
        else:
            entries[f"{prefix}{modules[module]}.{attribute}"] = found[0]
    for module, parts in experts.items():
        entries |= fused_experts(module, *(parts.get(part, []) for part in ("gate", "up", "down")))
    return entries


def _generation_config(fields: dict[str, Any]) -> GenerationConfig:
    ends = [fields.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot")]
    ends += [index for index, token in enumerate(fields.get("tokenizer.ggml.tokens", ())) if token in TURN_ENDS]
    stops = [index for index in dict.fromkeys(ends) if index is not None] or None
    return GenerationConfig(bos_token_id=fields.get("tokenizer.ggml.bos_token_id"), eos_token_id=stops)


def read(files: list[str], remote: HfFileSystem | None = None) -> Source:
    """Of remote files only the headers are read, which serves for a plan and no more."""
    headers = []
    for path in files:
        if remote is None and not os.path.isfile(path):
            raise ValueError(f"there is no folder or file {path}")
        with (open if remote is None else remote.open)(path, "rb") as file:
            headers.append(read_header(file, path))
    fields, tensors = headers[0][0], {name: stored for _, listed in headers for name, stored in listed.items()}
    if remote is not None:
        tensors = {name: stored for name, stored in tensors.items() if len(stored.shape) > 1}
    with reading(files[0]):
        if (parts := fields.get("split.count") or 1) != len(files):
            raise ValueError(f"it is one of {parts} parts, whose names must end as in -00001-of-{parts:05}.gguf")
        architecture = setting(fields, "general.architecture", MODEL_TYPES)
        own = {key.removeprefix(f"{architecture}."): value for key, value in fields.items()}
        ids = {f"{kind}_token_id": fields.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")}
        config = read_config(_config(architecture, own, tensors) | ids | {"pad_token_id": None})
        entries = _entries(architecture, tensors, config.head_dim)
        is_float = all(matrices(*item)[0].bits == FLOAT_BITS for item in tensors.items())
        return Source("GGUF", config, files, entries, _generation_config(fields), is_float)
