"""A sample of the sweep, the rest of it as slow tests, and real models that are not causal."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from architectures import build, outputs
from sweep import CASES, check, lost_types
from tiny import load, relative_error, saved

from hf_lowbit import LowBitConfig, summary

# One of each way to be unusual: scaled embeddings, a Linear subclass, Conv1D, code that reads or rescales `.weight`,
# MultiheadAttention, shared layers, several tied tables, experts of their own kind, and features as inputs.
SAMPLE = {
    *((name, "causal") for name in ("gemma2", "falcon", "gpt2", "mamba", "rwkv", "llama4_text", "zamba2")),
    *[("t5", "sequence to sequence"), ("bert", "encoder"), ("siglip", "vision-language")],
    *[("llava", "vision-language"), ("whisper", "speech")],
}
PAGE = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text("utf-8")
QUICK = [case for case in CASES if (case[0], case[2]) in SAMPLE]


def case_name(case):
    return f"{case[0]}-{case[2]}"


@pytest.mark.parametrize("case", QUICK, ids=case_name)
def test_a_sample_of_architectures(case, tmp_path):
    check(*build(*case), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in QUICK], ids=case_name)
def test_every_other_architecture(case, tmp_path):
    try:
        source, inputs = build(*case)
    except LookupError as error:
        siblings = {other: other != case for other in CASES if other[0] == case[0]}
        assert case[0] not in lost_types(PAGE, siblings), f"it used to build: {error}"
        pytest.skip(str(error))
    check(source, inputs, tmp_path)


def test_the_sweep_notices_a_type_that_no_longer_builds():
    page = "| `llama` | passes |\n| `gpt2` | passes |\n| `of_a_later_version` | passes |"
    assert lost_types(page, {("llama",): ["passes"], ("gpt2",): None, ("bert",): None}) == ["gpt2"]


@pytest.mark.parametrize(("bits", "overrides", "seeing"), [(3, None, 6), (8, None, 8), (4, {"model": {"bits": 4}}, 4)])
def test_the_parts_that_see_have_at_least_6_bits_unless_overridden(tmp_path, bits, overrides, seeing):
    source, _ = build("llava", "AutoModelForImageTextToText", "vision-language")
    folder, expected = saved(source, tmp_path), {"vision_tower.encoder": {seeing}, "multi_modal_projector": {seeing}}
    for codebook, more in (("auto", {}), ("grid", {"language_model.layers": {bits}})):
        layers = summary(load(folder, type(source), bits=bits, overrides=overrides, codebook=codebook)).layers
        widths = {part: {layer.bits for layer in layers if part in layer.name} for part in expected | more}
        assert widths == expected | more


def test_a_model_with_nothing_to_pack_says_so(tmp_path):
    source, inputs = build("poolformer", "AutoModelForImageClassification", "vision")
    with pytest.warns(UserWarning, match="no layer that this config packs"):
        model = load(saved(source, tmp_path), type(source))
    assert torch.equal(outputs(model, inputs), outputs(source, inputs))


def test_part_of_a_fused_tensor_can_stay_in_float(tmp_path):
    source, inputs = build("nomic_bert", "AutoModelForMaskedLM", "encoder")  # stores q, k and v as one tensor
    for skipped in ("q_proj", "v_proj"):
        model = load(
            saved(source, tmp_path), type(source), bits=8, modules_to_not_convert=[skipped], compute_dtype="bfloat16"
        )
        widths = {layer.name.rpartition(".")[2]: layer.bits for layer in summary(model).layers}
        assert (widths[skipped], widths["k_proj"]) == (None, 8)
        assert relative_error(outputs(model, inputs), outputs(source, inputs)) < 0.05


def test_weights_beyond_float16_are_packed_before_any_cast(tmp_path):
    source, _ = build("llama")
    source.model.layers[0].mlp.down_proj.weight.data *= 1e6
    model = load(saved(source.to(torch.bfloat16), tmp_path), bits=8, compute_dtype="float16")
    layers = [m.model.layers[0].mlp.down_proj for m in (model, source)]
    assert relative_error(layers[0].dequantized(dtype=torch.float32), layers[1].weight.detach()) < 0.01


@pytest.mark.parametrize("embedding_bits", ["auto", None])
def test_whispers_tied_head_is_stored_once(tmp_path, embedding_bits):
    source, inputs = build("whisper", "AutoModelForSpeechSeq2Seq", "speech", max_source_positions=16)
    model = load(saved(source, tmp_path / "float"), type(source), embedding_bits=embedding_bits)
    again = load(saved(model, tmp_path / "packed"), type(source))
    assert b"proj_out" not in (tmp_path / "packed" / "model.safetensors").read_bytes()
    assert [p.data_ptr() for p in again.proj_out.parameters()] == [
        p.data_ptr() for p in again.get_input_embeddings().parameters()
    ]
    assert torch.equal(outputs(again, inputs), outputs(model, inputs))


@pytest.mark.parametrize(
    "case",
    [("whisper", "AutoModelForSpeechSeq2Seq", "speech"), ("wav2vec2", "AutoModelForCTC", "speech")],
    ids=case_name,
)
def test_float32_features_reach_a_narrower_model(tmp_path, case):
    source, inputs = build(*case)
    model = copy.deepcopy(load(saved(source, tmp_path), type(source), bits=8, compute_dtype="bfloat16"))
    features = inputs.pop(model.main_input_name)
    with torch.no_grad():
        expected = model(features.bfloat16(), **inputs).logits
        assert torch.equal(model(features, **inputs).logits, expected)
        assert torch.equal(model(**{model.main_input_name: features}, **inputs).logits, expected)


@pytest.mark.parametrize(("bits", "dtype"), [(8, "auto"), (4, "auto"), (8, "float16")])
def test_flan_t5_translates(bits, dtype):
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = load(name, transformers.AutoModelForSeq2SeqLM, bits=bits, compute_dtype=dtype)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    assert torch.stack(answer.logits).isfinite().all()
    assert tokenizer.decode(answer.sequences[0], skip_special_tokens=True).startswith("Das Haus ist ")


def test_distilbert_classifies():
    classify = transformers.pipeline(
        "text-classification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        model_kwargs={"quantization_config": LowBitConfig(4)},
    )
    results = classify(["A warm and very funny film.", "Dull, and far too long."])
    assert [result["label"] for result in results] == ["POSITIVE", "NEGATIVE"]
    assert all(result["score"] > 0.99 for result in results)


def test_vit_agrees_with_its_float_self():
    name, auto = "google/vit-base-patch16-224", transformers.AutoModelForImageClassification
    rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="ij")
    board = ((rows * 4).floor() + (columns * 4).floor()) % 2
    rings = (rows.hypot(columns) * 20).sin() > 0
    images = torch.stack([board, rings.float()])[:, None].expand(2, 3, 224, 224) * 2 - 1
    expected = outputs(auto.from_pretrained(name), {"pixel_values": images})
    actual = outputs(load(name, auto, bits=8, compute_dtype="auto"), {"pixel_values": images})
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))
    assert relative_error(actual, expected) < 0.05
