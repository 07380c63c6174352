import pytest
import torch
from architectures import build
from decoding import FAMILIES, SHAPE, TOKEN_IDS, in_steps, packed, stock, unevenly
from tiny import TOKENS, VOCAB, logits, relative_error
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_lowbit import LowBitConfig, quantize, summary
from hf_lowbit.backends import native
from hf_lowbit.engine.fused import fused_layer

PADDING = torch.tensor([[0, 0, 0] + [1] * 6, [1] * 9])
LONG = torch.randint(3, VOCAB, (2, 470), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_its_own_code(fused_steps, pauses, family):
    model = packed(family)
    original, layers, fastest = stock(model), model.config.num_hidden_layers, native.active_instruction_set()
    expected = logits(original)
    try:
        for name in native.instruction_sets():
            native.use_instruction_set(name)
            fused_steps.clear()
            assert relative_error(in_steps(model), expected) < 2e-5
            assert fused_steps == [size for size in (4, 1, 3, 1) for _ in range(layers)]
    finally:
        native.use_instruction_set(fastest)

    options = {"attention_mask": PADDING, "max_new_tokens": 4, "num_beams": 2}
    fused_steps.clear()
    assert torch.equal(model.generate(TOKENS, **options), original.generate(TOKENS, **options))
    assert len(fused_steps) == 4 * layers
    # Gemma 4's loop slices a prompt's hidden states halfway, so that goes layer by layer.
    assert set(pauses) <= ({"attend"} if family == "gemma4_text" else set())


def test_gemma4_with_experts_and_keys_for_values(fused_steps, pauses):
    experts = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
    heads = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    model = packed("gemma4_text", **experts, **heads)
    assert relative_error(in_steps(model), logits(stock(model))) < 2e-5
    assert (len(fused_steps), pauses) == (24, [])


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "lfm2", "qwen3_5_text"])
def test_a_prompt_of_several_slabs_on_top_of_a_cache(fused_steps, family):
    model = packed(family)
    assert relative_error(in_steps(model, LONG, [20, 449, 1]), logits(stock(model), LONG)) < 2e-5
    assert len(fused_steps) == 6


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_activations_and_cache_stay_near_the_float_ones(fused_steps, family):
    model, expected = packed(family, "bfloat16", int8=True), logits(stock(packed(family)))
    errors = (in_steps(model, sizes=[8, 1]) - expected).norm(dim=-1) / expected.norm(dim=-1)
    # The median, since rounding may tip a token's choice of experts.
    assert errors.isfinite().all() and errors.median() < 0.015 * model.config.num_hidden_layers
    assert len(fused_steps) == 2 * model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_trellis_weights_are_fused_too(fused_steps, family):
    model = packed(family, codebook="trellis")
    assert sum(layer.code == "trellis" for layer in summary(model).layers) >= 12
    assert relative_error(in_steps(model), logits(stock(model))) < 2e-5
    assert len(fused_steps) == 8


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_padding_does_not_reach_a_recurrent_state(fused_steps, pauses, family):
    model, options = packed(family), {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (one.generate(TOKENS, attention_mask=PADDING, **options).logits for one in (model, stock(model)))
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 2e-5
    assert (len(fused_steps), pauses) == (4, [])


def test_a_part_with_no_operation_runs_its_own_code_and_the_rest_is_fused(fused_steps, pauses, caplog):
    model = packed("llama", hidden_act="relu")
    fused_layer._log_once.cache_clear()
    assert relative_error(in_steps(model), logits(stock(model))) < 1e-5
    assert len(fused_steps) == 8 and set(pauses) == {"delegate"}
    reason = "mlp runs its own code: the core has no ReLU"
    assert caplog.text.count(reason) == 1
    assert {(block.fused, block.reason) for block in summary(model).blocks} == {(True, reason)}


ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
QWEN_VISION = dict(depth=1, hidden_size=32, embed_dim=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
SIGLIP = dict(
    num_hidden_layers=1, hidden_size=32, intermediate_size=32, num_attention_heads=2, image_size=28, patch_size=2
)


def vision_language(family, text, vision, **fields):
    torch.manual_seed(0)
    text = {"num_hidden_layers": 2, "initializer_range": 0.1} | SHAPE | TOKEN_IDS | text
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision), **fields)
    model = unevenly(AutoModelForImageTextToText.from_config(config))
    return quantize(model, LowBitConfig(compute_dtype="float32", int8_activations=False))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_the_decoder_of_a_vision_language_model(fused_steps, family):
    text = {"rope_parameters": dict(ROPE), "hidden_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
    model = vision_language(family, text | {"moe_intermediate_size": 32}, QWEN_VISION)
    options = {"attention_mask": PADDING, "max_new_tokens": 4}
    assert torch.equal(model.generate(TOKENS, **options), stock(model).generate(TOKENS, **options))
    assert len(fused_steps) == 8


@pytest.mark.parametrize("family", ["llava", "paligemma", "qwen3_5"])
def test_generating_from_an_image(fused_steps, family):
    model, inputs = build(family, "AutoModelForImageTextToText", "vision-language")
    quantize(model, LowBitConfig(compute_dtype="float32", int8_activations=False))
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (torch.cat(one.generate(**inputs, **options).logits) for one in (model, stock(model)))
    assert relative_error(actual, expected) < 2e-5
    assert len(fused_steps) == 4


def test_the_tokens_of_an_image_see_each_other_across_slabs(fused_steps):
    model = vision_language("gemma3", FAMILIES["gemma3_text"], SIGLIP, mm_tokens_per_image=196, image_token_index=2)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
    tokens = torch.cat([TOKENS[:1], torch.full((1, 196), 2), TOKENS[1:]], 1)
    inputs = {"input_ids": tokens, "token_type_ids": (tokens == 2).long(), "pixel_values": torch.randn(1, 3, 28, 28)}
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (torch.cat(one.generate(**inputs, **options).logits) for one in (model, stock(model)))
    assert relative_error(actual, expected) < 2e-5
    assert fused_steps == [214, 214, 1, 1]
