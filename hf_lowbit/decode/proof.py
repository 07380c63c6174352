"""Runs a few made-up tokens through a layer's own code and through its program, and compares the two.

That notices a patch to any class or function that the layer calls, and any change in Transformers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, EncoderDecoderCache

from hf_lowbit import compat
from hf_lowbit.compat import LinearAttentionLayer
from hf_lowbit.decode import step
from hf_lowbit.decode.program import Crossing, Program
from hf_lowbit.decode.step import Call

TOKENS = 4
INPUT_SIZE = 0.02
"""Small beside what the branches add to it."""
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 6e-2
"""In float32 throughout; and with 16-bit floats or int8 activations, which the two ways round differently."""


@functools.lru_cache(maxsize=32)
def _noise(shape: tuple[int, ...], dtype: torch.dtype, size: float = 1.0) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * size).to(dtype)


def _probe(program: Program, like: Call, cache_size: int) -> Call:
    dtype, attending = like.inputs.dtype, program.attending
    angles = side_inputs = None
    if like.angles is not None:
        turns = _noise((1, TOKENS, like.angles.cos.shape[-1]), like.angles.cos.dtype)
        angles = step.describe_angles(turns.cos(), turns.sin())
    if like.side_inputs is not None:
        side_inputs = _noise((1, TOKENS, like.side_inputs.shape[-1]), dtype)
    shared_states: dict[str, tuple[Tensor, Tensor]] | None = None if like.shared_states is None else {}
    if attending and attending.shared_as and like.shared_states is not None and not attending.keys.width:
        heads = like.shared_states[attending.shared_as][0].shape[1]
        keys, values = _noise((2, 1, heads, TOKENS, attending.head_size), dtype, 0.1)
        shared_states = {attending.shared_as: (keys, values)}
    cache = Cache(layers=[DynamicLayer() if attending else LinearAttentionLayer()] * cache_size)
    inputs = _noise((1, TOKENS, program.width), dtype, INPUT_SIZE).clone()
    mask = None
    if attending and attending.is_eager:  # which has no causal mask of its own
        mask = torch.ones((1, 1, TOKENS, TOKENS), dtype=torch.bool, device="cpu").tril()
    elif program.recurring and like.mask is not None:
        mask = like.mask.new_tensor([[0] + [1] * (TOKENS - 1)])
    return Call(inputs, cache, mask, angles, side_inputs, shared_states, {})


def _encoder_cache(crossing: Crossing, dtype: torch.dtype, cache_size: int) -> Cache:
    cache = Cache(layers=[DynamicLayer()] * cache_size)
    keys, values = _noise((2, 1, crossing.heads, TOKENS, crossing.head_size), dtype)
    cache.update(keys, values, crossing.layer_index)
    return cache


def _results(outputs: Tensor, cache: Cache) -> dict[str, Tensor]:
    """Each with a row for each token, or one row."""
    layer: Any = cache.layers[0]
    results = {"outputs": outputs[0]}
    if isinstance(layer, DynamicLayer) and layer.get_seq_length():
        results |= {name: getattr(layer, name)[0].transpose(0, 1).flatten(1) for name in ("keys", "values")}
    for name in ("conv_states", "recurrent_states"):
        if (state := getattr(layer, name, {}).get(0)) is not None:
            results[name] = state.flatten(1)
    return results


def _error(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    # The first token attends to nothing but itself. Of the rest the best counts, since rounding may tip a near tie
    # between experts or keys.
    actual, expected = actual[1 - TOKENS :].float(), expected[1 - TOKENS :].float()
    return float(((actual - expected).norm(dim=1) / (expected.norm(dim=1) + 1e-30)).min())


def disprove(layer: Any, own_code: Callable[..., Any], program: Program, like: Call) -> str | None:
    """How the two ways differ, if they do."""
    cache_size = 1 + max(getattr(module, "layer_idx", None) or 0 for module in layer.modules())
    ours, theirs = _probe(program, like, cache_size), _probe(program, like, cache_size)
    dtype, mask = like.inputs.dtype, theirs.mask
    if program.attending and mask is not None:
        mask = mask.to(dtype).log()
    arguments = {
        compat.CACHE_ARGUMENT: theirs.cache,
        "attention_mask": mask,
        "position_embeddings": theirs.angles and theirs.angles[:2],
        "per_layer_input": theirs.side_inputs,
        "shared_kv_states": theirs.shared_states,
    }
    if crossing := program.crossing:
        encoder_caches = [_encoder_cache(crossing, dtype, cache_size) for _ in range(2)]
        ours = ours._replace(
            encoded=step.describe_encoded(crossing, encoder_caches[0], ours.inputs, None) or ours.encoded
        )
        arguments[compat.CACHE_ARGUMENT] = EncoderDecoderCache(theirs.cache, encoder_caches[1])
        arguments["encoder_hidden_states"] = theirs.inputs
    try:
        outputs = own_code(theirs.inputs, **{name: value for name, value in arguments.items() if value is not None})
        expected, actual = _results(outputs, theirs.cache), _results(step.run(program, ours, None), ours.cache)
    except Exception as error:  # someone's code may want more of a call than this one has
        return f"it could not be compared with its own code: {error!r}"
    rounds = any(module.run_options.int8_activations for module in layer.modules() if hasattr(module, "run_options"))
    tolerance = ROUNDED_TOLERANCE if rounds or dtype != torch.float32 else EXACT_TOLERANCE
    for name, tensor in expected.items():
        if not _error(actual.get(name), tensor) <= tolerance:
            return f"its own code gives other {name} than the core does, so it has been patched or has changed"
    return None
