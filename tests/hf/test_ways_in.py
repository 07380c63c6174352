"""`quantize` and `from_pretrained` under the arguments, interruptions and weights that a float model takes."""

import multiprocessing

import pytest
import torch
import transformers
from tiny import TOKENS, load, logits, saved, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, GPTNeoConfig

from hf_lowbit import LowBitConfig, plan, quantize, summary
from hf_lowbit.hf import in_memory
from hf_lowbit.methods.calibration.batches import _revision


def dtypes(model):
    return {name: tensor.dtype for name, tensor in (*model.named_parameters(), *model.named_buffers())}


@pytest.mark.parametrize("has_room", [True, False])
def test_an_interrupted_quantize_leaves_a_whole_model(tmp_path, monkeypatch, has_room):
    model, pack = tiny_model(), in_memory.pack_tensor
    before = logits(model)

    def interrupted(weight, *arguments):
        if "layers.1" in weight.name:
            raise KeyboardInterrupt
        return pack(weight, *arguments)

    monkeypatch.setattr(in_memory, "pack_tensor", interrupted)
    monkeypatch.setattr(in_memory, "_has_room_for_both", lambda *_: has_room)
    with pytest.raises(KeyboardInterrupt):
        quantize(model, LowBitConfig(compute_dtype="bfloat16" if has_room else "auto"))
    assert torch.equal(logits(model), before) == has_room
    again = AutoModelForCausalLM.from_pretrained(saved(model, tmp_path), dtype=torch.float32)
    assert torch.equal(logits(again), logits(model))


def test_both_ways_give_the_same_dtypes(tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=32, kv_lora_rank=32, q_lora_rank=32)
    counts = dict(num_attention_heads=2, num_key_value_heads=2, n_routed_experts=4, num_experts_per_tok=2, n_group=1)
    config = AutoConfig.for_model(
        "deepseek_v3", vocab_size=211, num_hidden_layers=2, first_k_dense_replace=1, topk_group=1, **sizes, **counts
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    loaded = load(saved(model, tmp_path), compute_dtype="bfloat16")
    quantize(model, LowBitConfig(compute_dtype="bfloat16"))
    assert dtypes(model) == dtypes(loaded) and model.config.dtype == torch.bfloat16
    assert torch.equal(logits(model), logits(loaded))


def test_a_model_s_own_config_can_be_passed_back(tmp_path):
    model = quantize(tiny_model())
    again = AutoModelForCausalLM.from_pretrained(saved(model, tmp_path), config=model.config, dtype=torch.float32)
    assert torch.equal(logits(again), logits(model))
    with pytest.raises(ValueError, match="Remove `quantization_config`"):
        AutoModelForCausalLM.from_pretrained(saved(tiny_model(), tmp_path / "float"), config=model.config)


def test_a_resized_layer_is_new_and_float_or_refused(tmp_path):
    folder, options = saved(tiny_model(), tmp_path), dict(vocab_size=220, quantization_config=LowBitConfig())
    with pytest.raises((ValueError, RuntimeError), match=r"mismatched_sizes|disagrees"):
        AutoModelForCausalLM.from_pretrained(folder, **options)
    if transformers.__version__.startswith("5.17."):  # which resizes nothing under a quantizer
        with pytest.raises(ValueError, match=r"embed_tokens\.weight .* disagrees"):
            AutoModelForCausalLM.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
        return
    model = AutoModelForCausalLM.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
    assert logits(model).shape[-1] == 220 and model.lm_head.weight.requires_grad


def test_a_forked_child_can_generate(tmp_path):
    model = load(saved(tiny_model(), tmp_path))
    model.generate(TOKENS, max_new_tokens=2)
    child = multiprocessing.get_context("fork").Process(target=lambda: model.generate(TOKENS, max_new_tokens=2))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_two_bits_chosen_for_max_memory_are_warned_of(tmp_path, monkeypatch):
    def automatic(model, config, device_map, max_memory, loaded):
        return config.replace(bits=2 if max_memory else 8)

    monkeypatch.setattr("hf_lowbit.planning.fitting._automatic", automatic)
    options = dict(quantization_config=LowBitConfig("auto"), device_map="auto", max_memory={"cpu": "1GB"})
    with pytest.warns(UserWarning, match="2 bits without calibration"):
        AutoModelForCausalLM.from_pretrained(saved(tiny_model(), tmp_path), **options)


@pytest.mark.parametrize("kind", ["tiny", "outlier", "float16"])
def test_extreme_weights_are_refused_by_name(kind):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128))
    weight = model[0].weight.data.normal_(std=1e-6 if kind == "tiny" else 0.02)
    if kind == "outlier":
        weight[3, 5] = 1e9
    if kind == "float16":
        weight.uniform_(-65504, 65504)
        model.half()
    with pytest.raises(ValueError, match=r"cannot quantize 0\.weight: .*(too small|overflows)"):
        quantize(model, LowBitConfig(portable=kind == "tiny"))
    assert type(model[0]) is torch.nn.Linear


def test_a_model_that_another_quantizer_expanded_is_accepted():
    model = tiny_model()
    model.quantization_method = "gguf"
    assert any(layer.bits for layer in summary(quantize(model)).layers)


def test_a_nested_count_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="attention_types"):
        plan({"model_type": GPTNeoConfig.model_type, "attention_types": [[["global"], 10**6]]})


def test_the_tokenizer_is_sought_at_the_revision_of_the_weights(tmp_path):
    model = tiny_model()
    model.config.name_or_path = "some/model"
    file = tmp_path / "models--some--model" / "snapshots" / ("a" * 40) / "model.safetensors"
    assert _revision(model, [str(file)]) == {"revision": "a" * 40, "cache_dir": tmp_path}
