import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import TOKENS, VOCAB, load, logits, relative_error, saved, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
from transformers.pytorch_utils import Conv1D

from hf_lowbit import LowBitConfig, LowBitEmbedding, LowBitLinear, quantize, summary

MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "no float parameter": ("olmo", {}),
}

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def source(request, tmp_path):
    model = tiny_model(request.param[0], **request.param[1])
    return model, saved(model, tmp_path / "float")


@pytest.fixture
def llama(tmp_path):
    return saved(tiny_model(), tmp_path / "float")


def bits_by_layer(model):
    return {layer.name: layer.bits for layer in summary(model).layers}


def test_each_bit_halves_the_error_and_costs_its_bytes(source):
    original, folder = source
    models = [load(folder, bits=bits, embedding_bits=bits, group_size=32, int8_activations=False) for bits in (4, 6, 8)]
    errors = [relative_error(logits(model), logits(original)) for model in models]
    sizes = [model.get_memory_footprint() for model in models]
    assert errors[0] < 0.2 and errors[1] < errors[0] / 3 and errors[2] < errors[1] / 3
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0 and sizes[2] < 0.4 * original.get_memory_footprint()


def test_loading_and_quantizing_in_memory_agree(source):
    original, folder = source
    assert quantize(original, LowBitConfig()) is original
    assert torch.equal(logits(original), logits(load(folder)))


def test_parameters_are_counted_as_in_the_float_model(source):
    original, folder = source
    model = load(folder)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == original.num_parameters(**options)
    assert summary(model).parameters == original.num_parameters()
    assert summary(model).bytes == model.get_memory_footprint()


def test_running_copying_and_casting_leave_the_packed_bytes_alone(source):
    model = load(source[1])
    before = {key: tensor.clone() for key, tensor in model.state_dict().items() if not tensor.is_floating_point()}
    expected = logits(model)
    model.generate(TOKENS, max_new_tokens=2, pad_token_id=0)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all(torch.equal(logits(other), expected) for other in copies)
    assert model.to("cpu", torch.bfloat16).dtype == model(TOKENS).logits.dtype == torch.bfloat16
    assert relative_error(logits(model), expected) < 0.03
    for other in (model, *copies):
        assert before and all(torch.equal(other.state_dict()[key], tensor) for key, tensor in before.items())
        assert other.num_parameters() == source[0].num_parameters()


def test_dequantizing_gives_an_ordinary_model(source, tmp_path):
    original, folder = source
    model = load(folder, int8_activations=False)
    expected = logits(model)
    model = model.dequantize()
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert model.get_memory_footprint() == original.get_memory_footprint()
    reloaded = AutoModelForCausalLM.from_pretrained(saved(model, tmp_path / "back"))
    assert not hasattr(reloaded.config, "quantization_config")
    assert relative_error(logits(reloaded), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:A packed weight was written")
def test_adding_tokens(source, tmp_path):
    model = load(source[1], int8_activations=False)
    before = logits(model)
    model.resize_token_embeddings(VOCAB + 5)
    assert relative_error(logits(model)[..., :VOCAB], before) < 1e-5
    new_tokens = torch.tensor([[VOCAB, VOCAB + 4]])
    reloaded = load(saved(model, tmp_path / "grown"), int8_activations=False)
    assert torch.equal(logits(reloaded, new_tokens), logits(model, new_tokens))


def test_layers_keep_their_kind():
    model = quantize(tiny_model("gpt2")).transformer
    assert isinstance(model.h[0].attn.c_attn, LowBitLinear) and isinstance(model.h[0].attn.c_attn, Conv1D)
    assert isinstance(model.wte, LowBitEmbedding) and type(model.wpe) is torch.nn.Embedding


def test_skips_and_overrides(llama):
    overrides = {"*.down_proj": {"bits": 6}, "layers.1.mlp.down_proj": {"bits": 3, "group_size": 128}}
    model = load(llama, modules_to_not_convert=["layers.0.self_attn"], overrides=overrides, embedding_bits=None)
    bits = bits_by_layer(model)
    assert [bits[f"model.layers.{index}.mlp.down_proj"] for index in (0, 1)] == [6, 3]
    assert [bits[f"model.layers.{index}.self_attn.q_proj"] is None for index in (0, 1)] == [True, False]
    assert bits["lm_head"] is bits["model.embed_tokens"] is None
    assert "in modules_to_not_convert" in str(summary(model))


@pytest.mark.parametrize(("name", "nearest"), [("mlp.gate", "mlp.gate_proj"), ("dwon_proj", "down_proj")])
def test_a_name_matches_whole_segments_or_warns(llama, name, nearest):
    with pytest.warns(UserWarning, match=f"matches no layer; did you mean '{nearest}'"):
        assert None not in bits_by_layer(load(llama, modules_to_not_convert=[name])).values()


def test_the_callers_config_is_not_changed(llama):
    config = LowBitConfig()
    AutoModelForCausalLM.from_pretrained(llama, quantization_config=config)
    assert config == LowBitConfig()


def test_a_model_that_shares_the_config_stays_float():
    model = tiny_model()
    sibling = type(model)(model.config)
    quantize(model)
    assert not hasattr(sibling.config, "quantization_config") and model.model.config is model.config


@pytest.mark.filterwarnings("ignore:A packed weight was written")
def test_packing_again_keeps_the_settings(llama):
    model = load(llama, bits=8, int8_activations=False)
    model.resize_token_embeddings(VOCAB + 1)
    assert set(bits_by_layer(quantize(model)).values()) == {8}
    assert model.lm_head.run_options.int8_activations is False


def test_dequantizing_gives_the_dtype_asked_for_or_else_the_current_one(llama):
    assert load(llama).to(torch.bfloat16).dequantize(torch.float32).lm_head.weight.dtype == torch.float32
    assert load(llama).to(torch.bfloat16).dequantize().lm_head.weight.dtype == torch.bfloat16


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_non_finite_source_weights_are_refused(llama, name, value):
    edit_weights(llama, lambda tensors: tensors[name].view(-1)[5:6].fill_(value))
    with pytest.raises(ValueError, match=f"{name}.*NaN or infinite"):
        load(llama)
    model = AutoModelForCausalLM.from_pretrained(llama)
    with pytest.raises(ValueError, match=f"{name}.*NaN or infinite"):
        quantize(model)
    assert not any(isinstance(module, LowBitLinear) for module in model.modules())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "lacks the tensor"),
        (lambda tensors, name: tensors.update({name: tensors[name].to(torch.int8)}), "already quantized"),
        (lambda tensors, name: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}), "already quantized"),
    ],
)
def test_a_damaged_or_foreign_source_is_refused(llama, change, message):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(llama, lambda tensors: change(tensors, name))
    with pytest.raises(ValueError, match=message) as caught:
        load(llama)
    assert name in str(caught.value)


def test_a_model_that_says_it_is_quantized_is_refused(tmp_path):
    model = tiny_model()
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    with pytest.raises(ValueError, match="GPTQ"):
        load(saved(model, tmp_path))
    with pytest.raises(ValueError, match="already quantized"):
        quantize(quantize(tiny_model()))


@pytest.fixture(scope="module")
def chat():
    return pipeline("text-generation", SMOLLM, model_kwargs={"quantization_config": LowBitConfig(bits=4)})


def test_smollm_at_4_bits_stays_close_to_float(chat):
    """On these 438 tokens, x86 gives 0.072 in float32 and 0.074 in bfloat16. A rise of 25% passes 0.09."""
    tokens = chat.tokenizer(Path(__file__).with_name("passage.txt").read_text("utf-8"), return_tensors="pt").input_ids
    floats = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    actual, expected = (logits(model, tokens)[0].log_softmax(-1) for model in (chat.model, floats))
    assert torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True) < 0.085


def test_smollm_answers_through_a_pipeline(chat):
    turns = chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=16, do_sample=False)
    assert "Paris" in turns[0]["generated_text"][-1]["content"]
    report = summary(chat.model)
    blocks = [layer for layer in report.layers if ".layers." in layer.name]
    assert {layer.backend for layer in report.layers} == {"cpu"}
    assert 8 * sum(layer.bytes for layer in blocks) / sum(layer.shape[0] * layer.shape[1] for layer in blocks) <= 4.55


def test_distilgpt2_continues_as_the_float_model_does():
    name = "distilbert/distilgpt2"
    prompt = AutoTokenizer.from_pretrained(name)("Monday, Tuesday, Wednesday,", return_tensors="pt")
    models = load(name, bits=8), AutoModelForCausalLM.from_pretrained(name)
    assert torch.equal(*(model.generate(**prompt, max_new_tokens=6, do_sample=False) for model in models))


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_tracing_records_the_products():
    model = quantize(torch.nn.Sequential(torch.nn.Embedding(VOCAB, 64), torch.nn.Linear(64, 5)))
    assert torch.equal(torch.jit.trace(model, TOKENS.flip(1))(TOKENS), model(TOKENS))
