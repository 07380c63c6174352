import copy
import pickle

import pytest
import torch
from decoding import in_steps, packed, stock
from tiny import TOKENS, VOCAB, logits, relative_error
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from hf_lowbit import LowBitConfig
from hf_lowbit.compat import CACHE_ARGUMENT
from hf_lowbit.engine import add_acceleration
from hf_lowbit.engine.fused import kv_cache as stores


def filled(model, tokens=TOKENS):
    cache = DynamicCache(config=model.config)
    in_steps(model, tokens, [tokens.shape[1]], cache)
    return cache


@pytest.mark.parametrize(
    ("int8", "kv_bits", "stored", "error"),
    [
        (True, "auto", torch.int8, 1e-2),
        (False, "auto", torch.float32, 1e-6),
        (False, 8, torch.int8, 1e-2),
        (False, 16, torch.float16, 4e-4),
        (True, None, torch.float32, 2e-3),
    ],
)
def test_readers_get_floats_whatever_is_stored(instruction_set, int8, kv_bits, stored, error):
    model = packed(int8=int8, kv_bits=kv_bits, head_dim=48)
    ours, theirs = filled(model).layers[0], filled(stock(model)).layers[0]
    assert ours.store.memory.dtype == stored
    assert ours.keys.dtype == ours.values.dtype == torch.float32
    assert max(relative_error(ours.keys, theirs.keys), relative_error(ours.values, theirs.values)) < error


@pytest.mark.parametrize("kv_bits", [8, 16])
def test_attention_on_stored_heads_is_attention_on_what_readers_get(instruction_set, kv_bits):
    model, exact = packed(kv_bits=kv_bits, head_dim=80), packed(head_dim=80)
    tokens = torch.randint(VOCAB, (2, 120), generator=torch.Generator().manual_seed(0))
    assert relative_error(in_steps(model, tokens, [70, 40, 9, 1]), logits(exact, tokens)) < {8: 0.03, 16: 1e-3}[kv_bits]


@pytest.mark.parametrize("size", [16, 96, 256])
def test_integer_products_add_little_to_the_error_of_int8_heads(instruction_set, size):
    """A long prompt takes the float kernel, and single tokens the integer one, on the same codes."""
    model = packed(kv_bits=8, head_dim=size, num_hidden_layers=1)
    tokens = torch.randint(VOCAB, (1, 150), generator=torch.Generator().manual_seed(0))
    whole = in_steps(model, tokens, [150])
    rounding = relative_error(whole, logits(model, tokens))
    assert relative_error(in_steps(model, tokens, [15] * 10), whole) < rounding / 20


def test_auto_keeps_floats_for_a_layer_whose_biases_dwarf_its_keys():
    errors = {}
    for kv_bits, stored in (("auto", [torch.float32, torch.int8]), (8, [torch.int8] * 2)):
        model = packed()  # whose float products leave the cache as the only error
        add_acceleration(model, LowBitConfig(kv_bits=kv_bits))
        attention = model.model.layers[0].self_attn
        for linear in (attention.q_proj, attention.k_proj):
            linear.bias.data[15::32] = 100  # the channel that turns most slowly
        assert [layer.store.memory.dtype for layer in filled(model).layers] == stored
        errors[kv_bits] = relative_error(in_steps(model), logits(model))
    assert errors["auto"] < errors[8] / 2


def test_a_key_with_an_outlier_channel_keeps_its_other_channels():
    keys = torch.randn(1, 1, 50, 64, generator=torch.Generator().manual_seed(0))
    keys[..., 3] = 100
    store = stores.Store(1, 1, 64, torch.float32, torch.int8)
    store.fill(keys, keys)
    assert relative_error(store.floats()[0][..., 4:], keys[..., 4:]) < 0.05  # 0.23 by a scale for each key alone


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_a_cache_that_outgrows_its_room(monkeypatch, family):
    monkeypatch.setattr(stores, "SPARE_TOKENS", 2)
    model, tokens = packed(family), TOKENS.repeat(1, 3)
    assert relative_error(in_steps(model, tokens, [14] + [1] * 13), logits(stock(model), tokens)) < 1e-5


def test_a_window_is_cropped_only_while_it_records_its_past():
    model = packed("mistral")
    cache = filled(model, TOKENS[:, :5])
    cache.activate_past_recording()
    in_steps(model, TOKENS[:, :3], [3], cache)
    cache.crop(-3)
    assert (cache.get_seq_length(), len(cache.layers[0].store)) == (5, 3)
    assert relative_error(in_steps(model, TOKENS[:, 5:], [4], cache), logits(model)[:, 5:]) < 1e-5
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        filled(model).crop(-1)


def test_what_is_written_to_keys_and_values_counts():
    results = []
    for model in (packed(kv_bits=16), stock(packed())):
        cache = filled(model)
        cache.layers[0].values.mul_(3)
        cache.layers[1].keys = torch.zeros(2, 2, 9, 32)
        cache.batch_select_indices(torch.tensor([1]))
        results.append(in_steps(model, TOKENS[:1, :2], [1, 1], cache))
    assert relative_error(*results) < 1e-3


def test_a_pickle_holds_transformers_own_layers_and_no_spare_room():
    cache = filled(packed(kv_bits=8))
    data = pickle.dumps(cache)
    opened = pickle.loads(data)
    assert b"hf_lowbit" not in data and type(opened.layers[0]) is DynamicLayer
    assert opened.layers[0].keys.untyped_storage().nbytes() == opened.layers[0].keys.nbytes
    assert torch.equal(opened.layers[0].keys, cache.layers[0].keys)


def test_a_saved_cache_opens_as_weights_only_and_goes_on(tmp_path):
    model = packed("ministral")
    in_steps(model, TOKENS[:, :6], [6], cache := DynamicCache(config=model.config))
    torch.save(cache, tmp_path / "cache.pt")
    with torch.serialization.safe_globals([DynamicCache, DynamicLayer, DynamicSlidingWindowLayer]):
        opened = torch.load(tmp_path / "cache.pt")
    assert torch.equal(*(in_steps(model, TOKENS[:, 6:], [2, 1], one) for one in (opened, cache)))


@torch.no_grad()
def test_a_mask_with_one_row_for_all_tokens():
    model, mask = packed(), torch.ones(1, 1, 1, TOKENS.shape[1], dtype=torch.bool)
    cached = model(TOKENS, attention_mask=mask, **{CACHE_ARGUMENT: DynamicCache()}).logits
    assert relative_error(cached, stock(model)(TOKENS, attention_mask=mask).logits) < 1e-4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: _with_layers(cache, copy.copy)])
def test_copies_of_a_cache_and_kept_tensors_do_not_disturb_each_other(duplicate):
    model, cache, other_tokens = packed(), DynamicCache(), torch.cat([TOKENS[:, :5], TOKENS[:, :4]], 1)
    in_steps(model, TOKENS[:, :5], [5], cache)
    other = duplicate(cache)
    for position in range(5, 9):
        ours = in_steps(model, TOKENS[:, position, None], [1], cache)
        theirs = in_steps(model, other_tokens[:, position, None], [1], other)
    assert relative_error(ours, logits(model)[:, -1:]) < 1e-5
    assert relative_error(theirs, logits(model, other_tokens)[:, -1:]) < 1e-5
    kept = cache.layers[0].keys
    values = kept.clone()
    cache.crop(-3)
    in_steps(model, TOKENS[:, :2], [1, 1], cache)
    assert torch.equal(kept, values)


def _with_layers(cache, duplicate):
    other = copy.copy(cache)
    other.layers = [duplicate(layer) for layer in cache.layers]
    return other


def test_a_cache_of_another_batch_size_is_still_an_error():
    model, cache = packed(), DynamicCache()
    in_steps(model, TOKENS[:1], [9], cache)
    with pytest.raises(RuntimeError, match="must match"):
        in_steps(model, TOKENS[:, :1], [1], cache)
