"""How much each weight's rounding error matters, guessed from its place in the model."""

import collections
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_lowbit.methods.packing import weight_named
from hf_lowbit.methods.targets import Assignment, Target

# Relative KL divergence per layer at equal widths: rounded medians over SmolLM2, GPT-2 and Granite's experts. It goes
# by role and hardly by size, so a narrow layer is cheap to widen, and all the experts of a block count as one layer.
# The first match counts.
ROLES = (
    (r"\.(q|q_proj|q_lin|query|wq|q_b_proj)\.", 0.5),
    (r"\.(k|k_proj|k_lin|key|wk)\.", 0.7),
    (r"\.(v|v_proj|v_lin|value|wv)\.", 0.7),
    (r"qkv|query_key_value|c_attn|kv_[ab]_proj|to_kv", 2.5),
    (r"att(n|ention)", 0.6),
    (r"gate_up", 2.0),
)
FEED_FORWARD_AT_END = (8.0, 2.5)
"""Factors for the last block's feed-forward layers, and for those of the block before it."""
FIRST_BLOCKS = (2.5, 1.6)
HEAD_SHARE = 0.5
"""An output head weighs this much of all the blocks together, since its error goes straight into the logits."""
HEAD_SHARE_AFTER_BIAS = 16.0
"""Where the norms have a bias, as GPT-2's do, the head's input has a large constant part, which meets its error too."""
INPUT_EMBEDDING_SHARE = 0.05

_BLOCK_INDEX = re.compile(r"(.*?)(?:^|\.)(\d+)\.")
_ONE_OF_MANY_EXPERTS = re.compile(r"(.*experts\.)(?:expert_)?\d+(\..*)")


def _place(name: str) -> tuple[str, int] | None:
    """The stack of blocks that holds a weight, and the block's index."""
    found = _BLOCK_INDEX.match(name)
    return (found[1], int(found[2])) if found else None


def _in_blocks(targets: dict[str, Target]) -> dict[str, float]:
    places = {name: _place(name) for name in targets}
    last: dict[str, int] = {}
    for stack, index in filter(None, places.values()):
        last[stack] = max(index, last.get(stack, 0))
    kinds = {name: _ONE_OF_MANY_EXPERTS.sub(r"\1\2", name) for name in targets}
    siblings = collections.Counter(kinds.values())
    result = {}
    for name, place in places.items():
        dotted = f".{name.lower()}."
        value = next((value for pattern, value in ROLES if re.search(pattern, dotted)), 1.0) / siblings[kinds[name]]
        if place is None:
            value *= FEED_FORWARD_AT_END[0]  # a projector or pooler, which no residual path goes around
        elif place[1] < len(FIRST_BLOCKS):
            value *= FIRST_BLOCKS[place[1]]
        elif (from_end := last[place[0]] - place[1]) < len(FEED_FORWARD_AT_END):
            value *= 1.0 if re.search(r"att(n|ention)", dotted) else FEED_FORWARD_AT_END[from_end]
        result[name] = value
    return result


def is_language_model(model: nn.Module) -> bool:
    """Decoder-only and able to write text: the kind that the figures above were measured on."""
    return isinstance(model, PreTrainedModel) and model.can_generate() and not model.config.is_encoder_decoder


def _norms_have_bias(model: Any) -> bool:
    return any(isinstance(part, nn.LayerNorm) and part.bias is not None for part in model.get_decoder().modules())


def is_head(model: nn.Module, target: Target) -> bool:
    modules = (weight_named(model, name).module for name in target.names)
    return target.is_embedding and not all(isinstance(module, nn.Embedding) for module in modules)


def expected_sensitivity(model: nn.Module, assignment: Assignment) -> dict[str, float]:
    """By stored name, in no unit. It needs no weight, so that a plan made from the config alone is exact."""
    result = _in_blocks({name: target for name, target in assignment.targets.items() if not target.is_embedding})
    blocks = sum(result.values()) or 1.0
    head_share = HEAD_SHARE_AFTER_BIAS if is_language_model(model) and _norms_have_bias(model) else HEAD_SHARE
    for name, target in assignment.targets.items():
        if target.is_embedding:
            result[name] = blocks * (head_share if is_head(model, target) else INPUT_EMBEDDING_SHARE)
    return result
