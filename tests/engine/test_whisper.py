"""A decoder that also attends to an encoder."""

import pytest
import torch
from decoding import packed, stock, unevenly
from tiny import TOKENS, VOCAB, relative_error
from transformers import GenerationMixin, WhisperConfig, WhisperForCausalLM, WhisperForConditionalGeneration
from transformers.models.whisper.modeling_whisper import WhisperAttention

from hf_lowbit import LowBitConfig, compat, plan, quantize, summary
from hf_lowbit.backends import native

SOUND = torch.randn(2, 80, 150, generator=torch.Generator().manual_seed(0))


def whisper(model_class=WhisperForConditionalGeneration, kv_bits="auto"):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    ids = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None)
    config = WhisperConfig(vocab_size=VOCAB, d_model=64, max_source_positions=75, init_std=0.15, **halves, **ids)
    packing = LowBitConfig(compute_dtype="float32", int8_activations=False, kv_bits=kv_bits)
    return quantize(unevenly(model_class(config)), packing)


@torch.no_grad()
def in_steps(model, **options):
    encoded, cache, parts = model.get_encoder()(SOUND), None, []
    for part in TOKENS.split([4, 1, 3, 1], 1):
        outputs = model(encoder_outputs=encoded, decoder_input_ids=part, **{compat.CACHE_ARGUMENT: cache}, **options)
        cache = outputs[compat.CACHE_ARGUMENT]
        parts.append(outputs.logits)
    return torch.cat(parts, 1)


def test_it_gives_the_logits_of_its_own_code(fused_steps, pauses):
    model, fastest = whisper(), native.active_instruction_set()
    expected = in_steps(stock(model))
    try:
        for name in native.instruction_sets():
            native.use_instruction_set(name)
            fused_steps.clear()
            assert relative_error(in_steps(model), expected) < 2e-5
            assert (fused_steps, pauses) == ([1, 1, 3, 3, 1, 1], [])
    finally:
        native.use_instruction_set(fastest)
    assert [block.fused for block in summary(model).blocks] == [True, True]


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 10), ({"num_beams": 3}, 10), ({"cache_implementation": "static"}, 0)]
)
def test_generating(fused_steps, options, steps):
    model, options = whisper(), {"min_new_tokens": 6, "max_new_tokens": 6} | options
    expected = GenerationMixin.generate(stock(model), SOUND, **options)
    assert torch.equal(GenerationMixin.generate(model, SOUND, **options), expected)
    assert len(fused_steps) == steps


def test_the_encoder_s_keys_are_held_in_8_bits_and_read_as_floats():
    model, options = whisper(kv_bits=8), {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True}
    ours, theirs = (
        GenerationMixin.generate(one, SOUND, **options)[compat.CACHE_ARGUMENT].cross_attention_cache.layers[1]
        for one in (model, stock(model))
    )
    assert ours.store.memory.dtype == torch.int8
    assert relative_error(ours.keys, theirs.keys) < 0.01
    assert 1e-4 < relative_error(in_steps(model), in_steps(stock(model))) < 0.02


def test_a_patch_to_the_cross_attention_alone_is_noticed(monkeypatch, fused_steps):
    model, forward = whisper(), WhisperAttention.forward

    def halved(module, *args, **kwargs):
        outputs, weights = forward(module, *args, **kwargs)
        return outputs * (0.5 if module.is_decoder and not module.is_causal else 1), weights

    monkeypatch.setattr(WhisperAttention, "forward", halved)
    assert relative_error(in_steps(model), in_steps(stock(model))) < 2e-5
    assert not fused_steps


def test_a_decoder_without_an_encoder_runs_its_own_code(fused_steps):
    model, options = whisper(WhisperForCausalLM), {"min_new_tokens": 3, "max_new_tokens": 3}
    assert torch.equal(model.generate(TOKENS, **options), stock(model).generate(TOKENS, **options))
    assert not fused_steps


def test_a_cache_for_an_encoder_is_left_to_a_layer_whose_program_has_none(fused_steps):
    model = packed("gpt2", add_cross_attention=True)
    assert torch.equal(model.generate(TOKENS, max_new_tokens=3), stock(model).generate(TOKENS, max_new_tokens=3))
    assert not fused_steps


@pytest.mark.parametrize(
    ("model_class", "saved"), [(WhisperForConditionalGeneration, 128 - 36), (WhisperForCausalLM, 0)]
)
def test_a_plan_saves_bytes_only_on_the_fused_decoder_s_own_heads(model_class, saved):
    model, configs = whisper(model_class), [LowBitConfig(compute_dtype="float32", kv_bits=bits) for bits in (None, 8)]
    model.config.architectures = [model_class.__name__]
    floats, rounded = (plan(model, config, context_length=10).kv_cache_bytes for config in configs)
    assert floats - rounded == 10 * 2 * 2 * 2 * saved  # tokens, layers, heads, and keys with values
