"""What a config asks for is done or refused, and what it says of a packed model is true."""

import copy
import json

import peft
import pytest
import torch
from tiny import VOCAB, load, logits, relative_error, saved, tiny_model
from transformers import AutoModelForCausalLM, LlavaConfig, LlavaForConditionalGeneration

from hf_lowbit import LowBitConfig, plan, quantize
from hf_lowbit.nn.modules import packed_schemes

WIDE = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
BATCHES = [{"input_ids": torch.randint(3, VOCAB, (4, 64), generator=torch.Generator().manual_seed(1))}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tiny_model(**WIDE), tmp_path_factory.mktemp("float"))


@pytest.fixture(scope="module")
def eight_bits(source, tmp_path_factory):
    return saved(load(source, bits=8), tmp_path_factory.mktemp("packed"))


def with_config(folder, config):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def merged(model, **settings):
    with pytest.warns(UserWarning, match="float layer again"):
        return peft.get_peft_model(model, peft.LoraConfig(**settings)).merge_and_unload()


@pytest.mark.parametrize(
    "fields",
    [{"bits": 4}, {"group_size": 128}, {"embedding_bits": 6}, {"max_size": "1MB"}, {"calibration": "self"}],
    ids=str,
)
def test_a_packed_checkpoint_refuses_other_weights(eight_bits, fields):
    with pytest.raises(ValueError, match=f"already packed at 8 bits, and not with {next(iter(fields))}="):
        load(eight_bits, **fields)


def test_a_width_counts_as_asked_for_however_it_was_set():
    assigned = LowBitConfig()
    assigned.bits = 4
    for config in (assigned, LowBitConfig(4), LowBitConfig().replace(bits=4), copy.deepcopy(LowBitConfig(4))):
        assert config.stated == {"bits": 4}
    assert not LowBitConfig(backend="cpu").replace(kv_bits=8).stated


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "fields",
    [{"backend": "reference"}, {"bits": 8, "embedding_bits": 8, "codebook": "grid"}, {"bits": "auto"}],
    ids=str,
)
def test_a_request_that_the_checkpoint_meets_is_valid(eight_bits, fields):
    assert load(eight_bits, **fields).config.quantization_config.bits == 8


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"bits": 3, "codebook": "trellis"},
        {"bits": 3, "overrides": {"down_proj": {"bits": 6}}, "modules_to_not_convert": ["q_proj"]},
        {"max_size": 105_000},
        {"bits": "auto", "max_size": 105_000},
        {"max_size": 105_000, "calibration": BATCHES},
        {"bits": "auto", "max_size": 105_000, "calibration": BATCHES},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_packed_models_config_repeats_the_load(source, tmp_path, fields):
    packed = load(source, **fields)
    assert torch.equal(logits(with_config(source, packed.config.quantization_config)), logits(packed))
    stored = load(saved(packed, tmp_path), **fields).config.quantization_config
    if "calibration" in fields:
        with pytest.raises(ValueError, match="set the config's `calibration`"):
            with_config(source, stored)
        stored.calibration = BATCHES
    else:
        assert plan(source, stored).weight_bytes == packed.get_memory_footprint()
    assert torch.equal(logits(with_config(source, stored)), logits(packed))
    assert torch.equal(logits(quantize(tiny_model(**WIDE), stored)), logits(packed))
    assert torch.equal(logits(with_config(tmp_path, stored)), logits(packed))


def test_an_edited_config_or_another_model_gets_what_the_fields_say(source):
    config = load(source).config.quantization_config
    deeper = quantize(tiny_model(), config)
    assert packed_schemes(deeper) == packed_schemes(quantize(tiny_model()))
    assert len(packed_schemes(deeper)) == 16
    config.bits = 8
    assert {scheme.bits for scheme in packed_schemes(with_config(source, config)).values()} == {8}


@pytest.mark.parametrize("config", [None, LowBitConfig(3, group_size=128, embedding_bits=4)])
def test_a_packed_part_of_a_container_keeps_its_labels(eight_bits, config):
    parts = torch.nn.ModuleList([load(eight_bits, int8_activations=False), tiny_model()])
    before, expected = parts[0].config.quantization_config.to_dict(), logits(parts[0])
    quantize(parts, config)
    assert parts[0].config.quantization_config.to_dict() == before and torch.equal(logits(parts[0]), expected)
    assert parts[1].config.quantization_config.bits == (config or LowBitConfig()).bits


def test_packing_a_few_more_layers_does_not_relabel_the_rest(eight_bits, tmp_path):
    config = LowBitConfig(3, embedding_bits=None, modules_to_not_convert=["mlp"])
    model = quantize(merged(load(eight_bits), target_modules=["q_proj"]), config)
    stored = json.loads((saved(model, tmp_path) / "config.json").read_text())["quantization_config"]
    assert (stored["bits"], stored["embedding_bits"], stored["modules_to_not_convert"]) == (8, 8, None)
    assert packed_schemes(load(tmp_path))["model.layers.0.self_attn.q_proj.weight"].bits == 3


def test_a_saved_merged_model_of_mixed_widths_is_packed_to_its_size_again(source, tmp_path):
    model = load(saved(merged(load(source, max_size=105_000), target_modules="all-linear"), tmp_path))
    assert 0.97 * 105_000 < quantize(model).get_memory_footprint() <= 105_000


def test_a_calibrated_model_is_calibrated_again_or_refused(source, tmp_path):
    model = merged(load(source, calibration=BATCHES), target_modules="all-linear", init_lora_weights=False)
    reloaded, tuned = load(saved(copy.deepcopy(model), tmp_path)), logits(model)
    with pytest.raises(ValueError, match="was calibrated"):
        quantize(reloaded)
    assert torch.equal(logits(reloaded), tuned)
    assert quantize(model).config.quantization_config.record.calibrated
    assert relative_error(logits(model), tuned) < relative_error(logits(quantize(reloaded, LowBitConfig())), tuned)


def test_a_live_expert_that_cannot_be_held_is_refused():
    model = tiny_model("mixtral", num_hidden_layers=1)
    model.model.layers[0].mlp.experts.down_proj.data[1, 3, 5] = 1e9
    with pytest.raises(ValueError, match=r"down_proj: .*too small"):
        quantize(model)


def test_a_size_budget_keeps_a_vision_tower_at_its_least_width():
    shape = dict(WIDE, num_attention_heads=4)
    config = LlavaConfig(
        text_config=dict(shape, vocab_size=VOCAB), vision_config=dict(shape, image_size=16, patch_size=8)
    )
    size = quantize(LlavaForConditionalGeneration(config), LowBitConfig(3)).get_memory_footprint()
    schemes = packed_schemes(quantize(LlavaForConditionalGeneration(config), LowBitConfig(max_size=size)))
    assert min(scheme.bits for name, scheme in schemes.items() if "vision_tower" in name) >= 6
