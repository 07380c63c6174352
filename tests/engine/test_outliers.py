"""Outlier channels, in models that compute what they did without them, stay away from 8-bit roundings."""

import pytest
import torch
from decoding import in_steps, packed
from tiny import load, logits, relative_error, saved, tiny_model
from transformers import DynamicCache

from hf_lowbit import LowBitConfig, quantize


def stored(model):
    in_steps(model, cache=(cache := DynamicCache()))
    return [layer.store.memory.dtype for layer in cache.layers]


def test_outliers_from_a_norm_of_the_keys():
    model = packed("qwen3", int8=True)
    attention, pair = model.model.layers[0].self_attn, [3, 27]  # which rotate into each other
    attention.k_norm.weight.data[pair] *= 300
    attention.q_norm.weight.data[pair] /= 300
    assert relative_error(in_steps(model), logits(packed("qwen3"))) < 0.03
    assert stored(model) == [torch.float32, torch.int8]


@pytest.mark.parametrize("source", ["keys", "values"])
def test_outliers_from_a_projection(source):
    plain, model = (tiny_model("qwen2", initializer_range=0.1) for _ in range(2))
    attention, rows = model.model.layers[0].self_attn, torch.arange(15, 128, 16)
    scaled = attention.k_proj if source == "keys" else attention.v_proj
    for tensor in (scaled.weight, scaled.bias):
        tensor.data[rows[:4]] *= 128
    for tensor in (attention.q_proj.weight, attention.q_proj.bias) if source == "keys" else [attention.o_proj.weight.T]:
        tensor.data[rows] /= 128
    assert relative_error(logits(model), logits(plain)) < 1e-5
    quantize(model, LowBitConfig(8, compute_dtype="float32"))
    assert relative_error(in_steps(model), logits(model)) < 0.03
    assert stored(model) == [torch.float32, torch.int8]


@pytest.mark.parametrize("bits", [4, 8])
def test_an_outlier_among_the_inputs_of_a_portable_layer(tmp_path, fused_steps, bits):
    model = tiny_model("qwen2", initializer_range=0.1)
    layer = model.model.layers[0]
    layer.post_attention_layernorm.weight.data[5] *= 1000
    for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
        linear.weight.data[:, 5] /= 1000
    folder = saved(quantize(model, LowBitConfig(bits, portable=True, compute_dtype="float32")), tmp_path)
    expected = logits(load(folder, backend="reference"))
    for one in (model, load(folder)):
        assert max(relative_error(logits(one), expected), relative_error(in_steps(one), expected)) < 0.04
        packed_modules = [(name, module) for name, module in one.named_modules() if hasattr(module, "run_options")]
        spared = [name for name, module in packed_modules if not module.run_options.int8_activations]
        assert spared == ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"]
    assert len(fused_steps) == 16
    assert relative_error(logits(load(folder, int8_activations=True)), expected) > 0.1
