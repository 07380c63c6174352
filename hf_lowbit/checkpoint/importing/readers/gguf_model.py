"""A GGUF file as a Transformers model: its parts, its names, and the undoing of what llama.cpp's converter does."""

import os
import re
from typing import Any

import torch
from huggingface_hub import HfFileSystem
from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.gguf_blocks import check_layout, matrices
from hf_lowbit.checkpoint.importing.readers.gguf_config import MODEL_TYPES, Keys, config_fields
from hf_lowbit.checkpoint.importing.readers.gguf_file import Stored, read_header
from hf_lowbit.checkpoint.importing.readers.gguf_generation import generation_config
from hf_lowbit.checkpoint.importing.readers.tensors import reading, setting
from hf_lowbit.checkpoint.importing.source import FLOAT_BITS, Entry, Matrix, Source, fused_experts
from hf_lowbit.planning.recipe.skeleton import read_config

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


def _vector(column: Matrix) -> Tensor:
    return column.floats(slice(0, column.shape[0]))[:, 0]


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


def _joined(headers: list[tuple[dict[str, Any], dict[str, Stored]]]) -> dict[str, Stored]:
    """The tensors of every part."""
    first, tensors = headers[0][0], dict[str, Stored]()
    if (parts := first.get("split.count") or 1) != len(headers):
        raise ValueError(f"it is one of {parts} parts, whose names must end as in -00001-of-{parts:05}.gguf")
    for index, (fields, listed) in enumerate(headers):
        if (number := fields.get("split.no", index)) != index:
            raise ValueError(f"the file named as its part {index + 1} is part {number + 1} by its split.no")
        if repeated := tensors.keys() & listed.keys():
            raise ValueError(f"two of its parts hold {min(repeated)}")
        check_layout(listed)
        tensors |= listed
    return tensors


def read(files: list[str], remote: HfFileSystem | None = None) -> Source:
    """Of remote files only the headers are read, which serves for a plan and no more."""
    headers = []
    for path in files:
        if remote is None and not os.path.isfile(path):
            raise ValueError(f"there is no folder or file {path}")
        with (open if remote is None else remote.open)(path, "rb") as file:
            headers.append(read_header(file, path))
    with reading(files[0]):
        fields, tensors = headers[0][0], _joined(headers)
        if remote is not None:
            tensors = {name: stored for name, stored in tensors.items() if len(stored.shape) > 1}
        architecture = setting(fields, "general.architecture", MODEL_TYPES)
        frequencies = tensors.pop("rope_freqs.weight", None) if architecture == "llama" else None
        divisors = None if frequencies is None else _vector(matrices("rope_freqs", frequencies)[0])
        vocabulary = tensors["token_embd.weight"].shape[0]
        settings = config_fields(Keys(architecture, fields), tensors, vocabulary, divisors)
        generation = generation_config(fields, vocabulary)
        ids = {"bos_token_id": generation.bos_token_id, "eos_token_id": fields.get("tokenizer.ggml.eos_token_id")}
        config = read_config(settings | ids | {"pad_token_id": None})
        entries = _entries(architecture, tensors, config.head_dim)
        is_float = all(matrices(*item)[0].bits == FLOAT_BITS for item in tensors.items())
        return Source("GGUF", config, files, entries, generation, is_float)
