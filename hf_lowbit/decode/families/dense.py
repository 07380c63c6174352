"""Families whose layers are attention and one MLP."""

import functools
from typing import Any

from hf_lowbit.decode.families import parts
from hf_lowbit.decode.families.parts import Recipe, feed_forward, pre_norm, rms_norm, rms_norm_from_one
from hf_lowbit.decode.program import ABSENT, NoOperation, Program, Value


def phi3_attention(program: Program, module: Any, x: Value) -> Value:
    widths = (heads * module.head_dim for heads in (module.config.num_attention_heads, module.num_key_value_heads))
    heads = program.linear(module.qkv_proj, x).split(*widths)
    return program.linear(module.o_proj, parts.rotary_attention(program, module, *heads))


def phi3_mlp(program: Program, module: Any, x: Value) -> Value:
    both = program.linear(module.gate_up_proj, x)
    return program.linear(module.down_proj, program.activate(module.activation_fn, *both.split(both.width // 2)))


def granite(program: Program, layer: Any, x: Value, name: str = "mlp", mlp: Recipe = parts.gated_mlp) -> Value:
    attended = parts.attention(program, layer.self_attn, rms_norm(program, layer.input_layernorm, x))
    x = program.add(x, attended, layer.residual_multiplier)
    fed = feed_forward(program, getattr(layer, name), rms_norm(program, layer.post_attention_layernorm, x), mlp)
    return program.add(x, fed, layer.residual_multiplier)


def olmo_norm(program: Program, module: Any, x: Value) -> Value:
    return program.normalize(x, x.width, 1e-5, offset=1.0, centred=True)


def olmo2(program: Program, layer: Any, x: Value) -> Value:
    x = program.add(x, rms_norm(program, layer.post_attention_layernorm, parts.attention(program, layer.self_attn, x)))
    return program.add(x, rms_norm(program, layer.post_feedforward_layernorm, feed_forward(program, layer.mlp, x)))


def sandwich(program: Program, layer: Any, x: Value, norm: Recipe, attention: Recipe) -> Value:
    """Gemma's layer, with a norm on either side of each branch."""
    attended = attention(program, layer.self_attn, norm(program, layer.input_layernorm, x))
    x = program.add(x, norm(program, layer.post_attention_layernorm, attended))
    fed = feed_forward(program, layer.mlp, norm(program, layer.pre_feedforward_layernorm, x))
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
    if layer.enable_moe_block:
        raise NoOperation("there is no recipe for Gemma 4's experts")
    x = sandwich(program, layer, x, rms_norm, gemma4_attention)
    if width := layer.hidden_size_per_layer_input:
        gated = program.activate(
            layer.act_fn, program.linear(layer.per_layer_input_gate, x), program.side_inputs(width)
        )
        projected = program.linear(layer.per_layer_projection, gated)
        x = program.add(x, rms_norm(program, layer.post_per_layer_input_norm, projected))
    return program.scale(x, layer.layer_scalar)


def layer_norm(program: Program, module: Any, x: Value) -> Value:
    return program.normalize(x, x.width, module.eps, module.weight, bias=module.bias, centred=True)


def gpt2_mlp(program: Program, module: Any, x: Value) -> Value:
    return program.linear(module.c_proj, program.activate(module.act, program.linear(module.c_fc, x)))


def gpt2(program: Program, layer: Any, x: Value) -> Value:
    heads = program.linear(layer.attn.c_attn, layer_norm(program, layer.ln_1, x)).split(x.width, x.width)
    x = program.add(x, program.linear(layer.attn.c_proj, program.attend(layer.attn, heads[0], heads[1], heads[2])))
    return program.add(x, feed_forward(program, layer.mlp, layer_norm(program, layer.ln_2, x), gpt2_mlp))


RECIPES: dict[str, Recipe] = {
    **dict.fromkeys(("Llama", "Mistral", "Ministral", "Qwen2", "Qwen3", "SmolLM3"), pre_norm()),
    **dict.fromkeys(("Qwen2VL", "Qwen2_5_VL", "Qwen3VLText"), pre_norm()),
    "Phi3": pre_norm(attention=phi3_attention, mlp=phi3_mlp),
    "Granite": granite,
    "Olmo": pre_norm(olmo_norm),
    "Olmo2": olmo2,
    "Olmo3": olmo2,
    "Gemma": pre_norm(rms_norm_from_one),
    "Gemma2": gemma2,
    "Gemma3": gemma2,
    "Gemma4Text": gemma4,
    "GPT2Block": gpt2,
}
