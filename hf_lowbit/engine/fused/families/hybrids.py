"""Families in which some layers have a convolution or a recurrence in place of attention."""

import functools
from typing import Any

from hf_lowbit.backends.native.decode_abi import Activation
from hf_lowbit.engine.fused.families import mixtures, parts
from hf_lowbit.engine.fused.families.parts import Recipe, feed_forward, rms_norm, rms_norm_from_one
from hf_lowbit.engine.fused.program import NoOperation, Program, Value


def stateful(program: Program, module: Any, x: Value, mixer: Recipe) -> Value:
    return program.attempt(module, x, lambda: mixer(program, module, program.without_padding(x)), takes_cache=True)


def lfm2_convolution(program: Program, module: Any, x: Value) -> Value:
    gate_in, gate_out, inputs = program.linear(module.in_proj, x).split(x.width, x.width)
    convolved = program.convolve(module.conv, program.multiply(inputs, gate_in), module.layer_idx)
    return program.linear(module.out_proj, program.multiply(convolved, gate_out))


def lfm2_attention(program: Program, module: Any, x: Value) -> Value:
    queries, keys, values = parts.projections(program, module, x)
    queries, keys = rms_norm(program, module.q_layernorm, queries), rms_norm(program, module.k_layernorm, keys)
    return program.linear(module.out_proj, parts.rotary_attention(program, module, queries, keys, values))


def lfm2_mlp(program: Program, module: Any, x: Value) -> Value:
    gate, up = program.linear(module.w1, x), program.linear(module.w3, x)
    return program.linear(module.w2, program.activate(Activation.SILU, gate, up))


def lfm2(program: Program, layer: Any, x: Value) -> Value:
    normed = rms_norm(program, layer.operator_norm, x)
    if layer.is_attention_layer:
        x = program.add(x, lfm2_attention(program, layer.self_attn, normed))
    else:
        x = program.add(x, stateful(program, layer.conv, normed, lfm2_convolution))
    return program.add(x, feed_forward(program, layer.feed_forward, rms_norm(program, layer.ffn_norm, x), lfm2_mlp))


def gated_delta_net(program: Program, module: Any, x: Value) -> Value:
    if module.activation != "silu":
        raise NoOperation(f"its convolution's activation is {module.activation}")
    linears = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
    mixed, gate, rates, times = (program.linear(linear, x) for linear in linears)
    mixed = program.activate(Activation.SILU, program.convolve(module.conv1d, mixed, module.layer_idx))
    queries, keys, _ = mixed.split(module.key_dim, module.key_dim)
    size = module.head_k_dim
    # Keys get a length of 1, and queries 1 / sqrt(size).
    program.normalize(queries, size, 1e-6 / size, offset=1 / size, in_place=True)
    program.normalize(keys, size, 1e-6 / size, offset=size**-0.5, in_place=True)
    recalled = rms_norm(program, module.norm, program.recur(module, mixed, rates, times))
    return program.linear(module.out_proj, program.activate(Activation.SILU, gate, recalled))


def gated_attention(program: Program, module: Any, x: Value) -> Value:
    both, keys, values = parts.projections(program, module, x)
    queries, gate = program.deinterleave(both, module.head_dim)
    queries, keys = rms_norm_from_one(program, module.q_norm, queries), rms_norm_from_one(program, module.k_norm, keys)
    attended = parts.rotary_attention(program, module, queries, keys, values)
    return program.linear(module.o_proj, program.activate(Activation.SIGMOID, gate, attended))


def qwen3_5(program: Program, layer: Any, x: Value, mlp: Recipe = parts.gated_mlp) -> Value:
    normed = rms_norm_from_one(program, layer.input_layernorm, x)
    if hasattr(layer, "linear_attn"):
        x = program.add(x, stateful(program, layer.linear_attn, normed, gated_delta_net))
    else:
        x = program.add(x, gated_attention(program, layer.self_attn, normed))
    normed = rms_norm_from_one(program, layer.post_attention_layernorm, x)
    return program.add(x, feed_forward(program, layer.mlp, normed, mlp))


RECIPES: dict[str, Recipe] = {
    "Lfm2": lfm2,
    "Qwen3_5": qwen3_5,
    "Qwen3_5Moe": functools.partial(qwen3_5, mlp=mixtures.experts_and_shared),
}
