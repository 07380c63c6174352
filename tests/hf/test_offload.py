import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from tiny import TOKENS, load, logits, relative_error, saved, tiny_model
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig, summary

PARTS = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
MODELS = {"untied": ("llama", False), "tied": ("llama", True), "mixture": ("mixtral", False)}


@pytest.fixture(scope="module", params=MODELS)
def folders(request, tmp_path_factory):
    model_type, tied = MODELS[request.param]
    source = saved(tiny_model(model_type, tie_word_embeddings=tied), tmp_path_factory.mktemp("float"))
    return {"float": source, "packed": saved(load(source), tmp_path_factory.mktemp("packed"))}


def offloaded(folder, on_disk, offload_folder):
    return AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=LowBitConfig(compute_dtype="float32"),
        device_map={part: "disk" if part in on_disk else "cpu" for part in PARTS},
        offload_folder=offload_folder,
    )


@pytest.mark.parametrize("source", ["float", "packed"])
@pytest.mark.parametrize(
    "on_disk",
    [["model.layers.1"], ["model.embed_tokens", "lm_head"], ["model.embed_tokens"], ["model.norm", "lm_head"], PARTS],
    ids=str,
)
def test_layers_on_disk_give_the_same_logits(folders, tmp_path, source, on_disk):
    resident = load(folders["packed"])
    splits_a_tie = resident.config.tie_word_embeddings and ("lm_head" in on_disk) != ("model.embed_tokens" in on_disk)
    if splits_a_tie and source == "packed":
        with pytest.raises(ValueError, match="both on disk or neither"):
            offloaded(folders[source], on_disk, tmp_path)
        return
    model = offloaded(folders[source], on_disk, tmp_path)
    assert any(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(logits(model), logits(resident))
    assert torch.equal(*(m.generate(TOKENS, max_new_tokens=3, do_sample=False) for m in (model, resident)))
    assert model.num_parameters() == resident.num_parameters()
    assert [layer.bits for layer in summary(model).layers] == [layer.bits for layer in summary(resident).layers]


@pytest.mark.parametrize("source", ["float", "packed"])
@pytest.mark.parametrize("on_disk", [["model.layers.1"], PARTS], ids=str)
def test_an_offloaded_model_saves(folders, tmp_path, source, on_disk):
    model = offloaded(folders[source], on_disk, tmp_path / "offload")
    assert torch.equal(logits(load(saved(model, tmp_path / "saved"))), logits(load(folders["packed"])))


def test_a_memory_limit_counts_packed_bytes(folders, tmp_path):
    resident = load(folders["packed"])
    size = resident.get_memory_footprint()
    for limit, spills in ((2 * size, False), (3 * size // 4, True)):
        model = AutoModelForCausalLM.from_pretrained(
            folders["float"],
            quantization_config=LowBitConfig(compute_dtype="float32"),
            device_map="auto",
            max_memory={"cpu": limit},
            offload_folder=tmp_path,
        )
        assert any(parameter.is_meta for parameter in model.parameters()) == spills
        assert torch.equal(logits(model), logits(resident))


def test_cpu_offload(folders):
    model = load(folders["packed"])
    expected = logits(model)
    assert torch.equal(logits(cpu_offload(model, torch.device("cpu"))), expected)


def test_changing_an_offloaded_weight_is_refused(folders, tmp_path):
    model = offloaded(folders["packed"], ["model.layers.1"], tmp_path)
    with pytest.raises(ValueError, match="offloaded"):
        model.dequantize()
    with pytest.raises(RuntimeError, match="offloaded"):
        model.model.layers[1].self_attn.q_proj.weight.data.add_(1)
    assert torch.equal(logits(model), logits(load(folders["packed"])))


def test_a_layer_with_a_device_hook_can_become_float(folders):
    model = load(folders["packed"], int8_activations=False)
    for layer in (model.lm_head, model.model.layers[0].self_attn.q_proj):
        add_hook_to_module(layer, AlignDevicesHook("cpu"))
    expected = logits(model)
    assert relative_error(logits(model.dequantize()), expected) < 1e-5
