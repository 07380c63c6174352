"""Made-up tokens and caches to try a layer on."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from hf_lowbit.compat import LinearAttentionLayer
from hf_lowbit.engine.fused import step
from hf_lowbit.engine.fused.program import CrossAttention, Program
from hf_lowbit.engine.fused.step import Call

INPUT_SIZE = 0.02
"""Small beside what the branches add to it."""


@functools.lru_cache(maxsize=32)
def noise(shape: tuple[int, ...], dtype: torch.dtype, size: float = 1.0) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * size).to(dtype)


def made_up_call(layer: Any, program: Program, like: Call, dtype: torch.dtype, tokens: int) -> Call:
    attention, angles, side_inputs = program.attention, None, None
    if like.angles is not None:
        turns = noise((1, tokens, like.angles.cos.shape[-1]), dtype)
        angles = step.describe_angles(turns.cos(), turns.sin())
    if like.side_inputs is not None and not program.recurrent:
        side_inputs = noise((1, tokens, like.side_inputs.shape[-1]), dtype)
    shared_states: dict[str, tuple[Tensor, Tensor]] | None = None if like.shared_states is None else {}
    if attention and attention.shared_as and like.shared_states is not None and not attention.keys.width:
        keys, values = noise((2, 1, attention.key_heads, tokens, attention.head_size), dtype, 0.1)
        shared_states = {attention.shared_as: (keys, values)}
    cache_size = 1 + max(getattr(module, "layer_idx", None) or 0 for module in layer.modules())
    cache = Cache(layers=[DynamicLayer() if attention else LinearAttentionLayer()] * cache_size)
    inputs = noise((1, tokens, program.width), dtype, INPUT_SIZE).clone()
    mask = None
    if attention and attention.is_eager:  # which has no causal mask of its own
        mask = torch.ones((1, 1, tokens, tokens), dtype=torch.bool, device="cpu").tril()
    elif program.recurrent and like.mask is not None:
        mask = like.mask.new_tensor([[0] + [1] * (tokens - 1)])
        side_inputs = mask.float()[..., None]
    return Call(inputs, cache, mask, angles, side_inputs, shared_states, {})


def encoder_cache(cross_attention: CrossAttention, keys: Tensor, values: Tensor) -> Cache:
    cache = Cache(layers=[DynamicLayer()] * (cross_attention.layer_index + 1))
    cache.update(keys, values, cross_attention.layer_index)
    return cache
