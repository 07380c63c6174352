import itertools
import pickle

import pytest
import torch
from conformance import DTYPES
from tiny import TOKENS, logits, relative_error, tiny_model
from torch.nn.functional import scaled_dot_product_attention

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.engine.fused import attention
from hf_lowbit.engine.fused.attention import attend


@pytest.fixture
def native_only(monkeypatch):
    """Fails a call that falls back to torch's attention."""
    run = attention.attend_in_core

    def never_declining(*arguments):
        output = run(*arguments)
        assert output is not None
        calls.append(1)
        return output

    calls = []
    monkeypatch.setattr(attention, "attend_in_core", never_declining)
    with torch.no_grad():
        yield
    assert calls


def heads(batch, count, tokens, size, dtype, seed):
    # Strided as a projection leaves them.
    values = torch.randn(batch, tokens, count, size, generator=torch.Generator().manual_seed(seed)) * 1.5
    return values.to(dtype).transpose(1, 2)


def assert_right(query, key, value, mask, causal):
    actual, _ = attend(torch.nn.Module(), query, key, value, mask, is_causal=causal)
    wide = (tensor.double() for tensor in (query, key, value))
    expected = scaled_dot_product_attention(*wide, mask, is_causal=causal and query.shape[2] > 1, enable_gqa=True)
    tolerance = {"rtol": torch.finfo(query.dtype).eps, "atol": 2e-5}
    torch.testing.assert_close(actual.double(), expected.transpose(1, 2), **tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_matches_float64(instruction_set, native_only, dtype):
    lengths = [(1, 1), (1, 17), (1, 300), (5, 5), (5, 40), (12, 12), (33, 70), (65, 65), (200, 200)]
    for (queries, keys), size, causal in itertools.product(lengths, (16, 80), (False, True)):
        key, value = (heads(2, 2, keys, size, dtype, seed) for seed in (1, 2))
        assert_right(heads(2, 4, queries, size, dtype, 0), key, value, None, causal)


@pytest.mark.parametrize("mask_batch", [1, 3])
def test_masks_with_a_query_that_sees_nothing(instruction_set, native_only, mask_batch):
    mask = torch.rand(mask_batch, 1, 14, 37, generator=torch.Generator().manual_seed(0)) > 0.5
    mask[0, 0, 2] = False
    key, value = (heads(3, 2, 37, 64, torch.float32, seed) for seed in (1, 2))
    assert_right(heads(3, 2, 14, 64, torch.float32, 0), key, value, mask, False)


@pytest.mark.parametrize("queries", [1, 40])
def test_huge_scores_stay_finite_and_nan_shows(instruction_set, native_only, queries):
    query, key, value = (heads(1, 1, count, 32, torch.float32, count) for count in (queries, 90, 90))
    actual, _ = attend(torch.nn.Module(), query * 1e4, key * 1e4, value, None, is_causal=False)
    torch.testing.assert_close(actual[0, :, 0], value[0, 0, (query @ key.mT)[0, 0].argmax(-1)])
    key[0, 0, 70, 3] = torch.nan
    assert attend(torch.nn.Module(), query, key, value, None, is_causal=False)[0].isnan().all()


@torch.no_grad()
def test_what_the_core_does_not_take_goes_to_torch():
    query, key, value = (heads(1, 2, 20, 32, torch.float32, seed) for seed in range(3))
    bias = heads(1, 2, 20, 20, torch.float32, 4)
    expected = scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)
    torch.testing.assert_close(attend(torch.nn.Module(), query, key, value, bias)[0], expected)
    with_bias = attend(torch.nn.Module(), query, key, value, None, is_causal=False, position_bias=bias)
    torch.testing.assert_close(with_bias[0], expected)


def test_a_packed_model_uses_it_and_still_follows_its_config(native_only):
    model = quantize(tiny_model("qwen2"), LowBitConfig(int8_activations=False))
    fast = logits(pickle.loads(pickle.dumps(model)))
    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation("eager")
    eager = model(TOKENS, output_attentions=True)
    assert eager.attentions[0].shape == (2, 4, 9, 9)
    assert relative_error(fast, eager.logits) < 1e-5


def test_code_that_treats_sdpa_specially_still_does(monkeypatch, native_only):
    model = quantize(tiny_model("qwen2"), LowBitConfig(int8_activations=False))
    module_class, answers = type(model.model.layers[0].self_attn), []
    forward = module_class.forward

    def asking(module, *args, **kwargs):
        name = module.config._attn_implementation
        answers.append((name == "sdpa", name != "sdpa", name in ("eager", "sdpa"), name == "eager"))
        return forward(module, *args, **kwargs)

    monkeypatch.setattr(module_class, "forward", asking)
    logits(model)
    assert answers == [(True, False, True, False)] * 2
