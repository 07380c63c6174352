import torch
from tiny import TOKENS, tiny_model
from transformers import DynamicCache

from hf_lowbit import compat, compat_decode


@torch.no_grad()
def test_the_hooks_that_capture_outputs():
    model, seen = tiny_model(), []
    model.set_attn_implementation("eager")
    model(TOKENS, output_hidden_states=True)
    layer = model.model.layers[0]
    (hook,), _ = (table.values() for table in compat.forward_hook_tables(layer.self_attn))
    assert compat_decode.is_capturing_hook(hook) and not compat_decode.is_capturing_hook(print)
    assert isinstance(layer, compat_decode.GradientCheckpointingLayer)
    layer.register_forward_hook(lambda *_: seen.append(compat_decode.captures_inside_layers()))
    for options in ({}, {"output_hidden_states": True}, {"output_attentions": True}):
        model(TOKENS, **options)
    assert seen == [False, False, True]


def test_the_classes_of_cache_layers():
    config = tiny_model().config
    config.sliding_window, config.layer_types = 4, ["sliding_attention", "linear_attention"]
    expected = [compat_decode.DynamicSlidingWindowLayer, compat_decode.LinearAttentionLayer]
    assert [*map(type, DynamicCache(config=config).layers)] == expected
