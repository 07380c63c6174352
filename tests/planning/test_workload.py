import pytest
import torch
from architectures import build
from decoding import in_steps, packed
from tiny import tiny_model
from transformers import Cache, DynamicCache

from hf_lowbit import LowBitConfig, plan
from hf_lowbit.planning.recipe import skeleton
from hf_lowbit.planning.workload import measure_workload
from hf_lowbit.text.sizes import format_size

BATCH, CONTEXT = 3, 40
SEQ2SEQ, SPEECH = ("AutoModelForSeq2SeqLM", "sequence to sequence"), ("AutoModelForSpeechSeq2Seq", "speech")
CASES = {
    "grouped-query": (("llama",), {"num_key_value_heads": 2}),
    "sliding window": (("mistral",), {"sliding_window": 16}),
    "window and full": (("gpt_oss",), {"sliding_window": 16}),
    "latent": (("deepseek_v3",), {}),
    "cross": (("t5", *SEQ2SEQ), {}),
    "speech": (("whisper", *SPEECH), {"max_source_positions": 50, "max_target_positions": CONTEXT}),
    "vision-language": (("qwen2_vl", "AutoModelForImageTextToText", "vision-language"), {}),
    "recurrent": (("mamba",), {}),
}


def real_cache_bytes(cache):
    if hasattr(cache, "cross_attention_cache"):
        return real_cache_bytes(cache.self_attention_cache) + real_cache_bytes(cache.cross_attention_cache)
    if hasattr(cache.layers[0], "conv_states"):
        states = [state for layer in cache.layers for state in (layer.conv_states[0], layer.recurrent_states[0])]
        return sum(state.nbytes for state in states)
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("kind", CASES)
def test_kv_bytes_equal_a_real_caches(kind):
    case, fields = CASES[kind]
    model, _ = build(*case, **fields)
    tokens = torch.randint(5, 200, (BATCH, CONTEXT))
    inputs = {"input_features": torch.randn(BATCH, 80, 100)} if kind == "speech" else {"input_ids": tokens}
    inputs |= {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        outputs = model(**inputs, use_cache=True)
    cache = next(value for value in outputs.values() if isinstance(value, Cache))
    found = plan(model, LowBitConfig(compute_dtype="float32", kv_bits=None), context_length=CONTEXT, batch_size=BATCH)
    assert (found.kv_cache_bytes, found.notes) == (real_cache_bytes(cache), ())
    assert found.requested.estimated_tokens_per_second > 0


@pytest.mark.parametrize(("family", "kv_bits"), [("ministral", "auto"), ("qwen3", 16), ("gemma4_text", 8)])
def test_kv_bytes_equal_those_that_fused_layers_hold(family, kv_bits):
    model = packed(family, int8=True, kv_bits=kv_bits)
    cache = DynamicCache(config=model.config)
    in_steps(model, torch.randint(5, 200, (BATCH, CONTEXT)), [CONTEXT], cache)
    used = [layer for layer in cache.layers if hasattr(layer, "store") or layer.keys is not None]
    held = [layer.store.held().nbytes if hasattr(layer, "store") else 2 * layer.keys.nbytes for layer in used]
    config = LowBitConfig(compute_dtype="float32", kv_bits=kv_bits)
    assert plan(model, config, context_length=CONTEXT, batch_size=BATCH).kv_cache_bytes == sum(held)


def test_a_recurrent_model_is_planned_at_any_length():
    model, _ = build("mamba")
    assert plan(model, context_length=100_000).kv_cache_bytes == plan(model, context_length=8).kv_cache_bytes > 0


def test_an_encoder_has_no_cache_and_no_decode_speed():
    found = plan(build("bert", "AutoModelForMaskedLM", "encoder")[0])
    assert (found.kv_cache_bytes, found.requested.estimated_tokens_per_second, found.notes) == (0, None, ())
    assert found.activation_bytes > 0


def test_activations_hold_the_widest_layer_and_no_matrix_of_scores():
    model = skeleton.build(tiny_model(intermediate_size=4096).config, torch.float32)
    one_layer = 2048 * 4096 * 4
    assert 3 * one_layer < measure_workload(model, 2048).activation_bytes < 3.2 * one_layer


def test_a_model_that_cannot_run_without_weights_gets_a_marked_estimate():
    model = skeleton.build(tiny_model().config, torch.float32)
    exact = measure_workload(model, 100)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.numpy())
    estimate = measure_workload(model, 100)
    assert (exact.caveat, estimate.kv_cache_bytes) == (None, exact.kv_cache_bytes)
    assert "plain attention is assumed" in estimate.caveat


def test_a_plan_says_how_large_an_automatic_cache_can_get():
    model = packed("qwen3", int8=True)
    automatic, fixed, floats = (plan(model, LowBitConfig(kv_bits=bits), batch_size=BATCH) for bits in ("auto", 8, None))
    assert automatic.kv_cache_bytes == fixed.kv_cache_bytes < floats.kv_cache_bytes
    assert f"can reach {format_size(floats.kv_cache_bytes)}" in automatic.notes[-1]
    assert fixed.notes == floats.notes == ()
