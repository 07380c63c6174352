"""Gemma, whose later layers have a norm on either side of each branch."""

import functools
from typing import Any

from torch import nn

from hf_lowbit.engine.fused.families import parts
from hf_lowbit.engine.fused.families.parts import Recipe, feed_forward, pre_norm, rms_norm, rms_norm_from_one
from hf_lowbit.engine.fused.program import ABSENT, Program, Value


def gemma4_experts(program: Program, layer: Any, x: Value) -> Value:
    router, matrix = layer.router, layer.router.proj
    normed = program.scale(program.normalize(x, x.width, router.eps, router.scale), router.scalar_root_size)
    scores = program.dense(matrix.weight, None, normed) if type(matrix) is nn.Linear else program.linear(matrix, normed)
    inputs, count = rms_norm(program, layer.pre_feedforward_layernorm_2, x), router.config.top_k_experts
    mixed = program.mix(layer.experts, inputs, scores, count, True, router.per_expert_scale)
    return rms_norm(program, layer.post_feedforward_layernorm_2, mixed)


def sandwich(program: Program, layer: Any, x: Value, norm: Recipe, attention: Recipe) -> Value:
    attended = attention(program, layer.self_attn, norm(program, layer.input_layernorm, x))
    x = program.add(x, norm(program, layer.post_attention_layernorm, attended))
    fed = feed_forward(program, layer.mlp, norm(program, layer.pre_feedforward_layernorm, x))
    if getattr(layer, "enable_moe_block", False):
        fed = program.add(norm(program, layer.post_feedforward_layernorm_1, fed), gemma4_experts(program, layer, x))
    return program.add(x, norm(program, layer.post_feedforward_layernorm, fed))


def gemma2(program: Program, layer: Any, x: Value) -> Value:
    return sandwich(program, layer, x, rms_norm_from_one, functools.partial(parts.attention, norm=rms_norm_from_one))


def gemma4_attention(program: Program, module: Any, x: Value) -> Value:
    size, keys, values = module.head_dim, ABSENT, ABSENT
    queries = program.rotate(rms_norm(program, module.q_norm, program.linear(module.q_proj, x)), size)
    if not module.is_kv_shared_layer:
        keys = program.linear(module.k_proj, x)
        values = keys if module.v_proj is None else program.linear(module.v_proj, x)
        values = program.normalize(values, size, module.config.rms_norm_eps, offset=1.0)
        keys = program.rotate(rms_norm(program, module.k_norm, keys), size)
    shared_as = module.layer_type if module.is_kv_shared_layer or module.store_full_length_kv else None
    return program.linear(module.o_proj, program.attend(module, queries, keys, values, shared_as))


def gemma4(program: Program, layer: Any, x: Value) -> Value:
    x = sandwich(program, layer, x, rms_norm, gemma4_attention)
    if width := layer.hidden_size_per_layer_input:
        gated = program.activate(
            layer.act_fn, program.linear(layer.per_layer_input_gate, x), program.side_inputs(width)
        )
        projected = program.linear(layer.per_layer_projection, gated)
        x = program.add(x, rms_norm(program, layer.post_per_layer_input_norm, projected))
    return program.scale(x, layer.layer_scalar)


RECIPES: dict[str, Recipe] = {
    "Gemma": pre_norm(rms_norm_from_one),
    "Gemma2": gemma2,
    "Gemma3": gemma2,
    "Gemma4Text": gemma4,
}
