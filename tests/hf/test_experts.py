import copy

import pytest
import torch
from architectures import build, outputs
from safetensors.torch import load_file, save_file
from tiny import load, relative_error, saved

import hf_lowbit
from hf_lowbit import LowBitConfig, backends, quantize, summary
from hf_lowbit.hf import loading
from hf_lowbit.nn import LowBitExperts

# Stored one expert a key (the first three), fused and transposed, and with forwards of their own (the last two).
LAYOUTS = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "jetmoe"]


@pytest.fixture(scope="module", params=LAYOUTS)
def mixture(request, tmp_path_factory):
    model, inputs = build(request.param)
    return model, inputs, saved(model, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    model, inputs = build("mixtral")
    return model, inputs, saved(model, tmp_path_factory.mktemp("mixtral"))


def test_experts_are_packed_and_routers_are_not(mixture):
    source, _, folder = mixture
    model = load(folder, codebook="grid")
    stacks = [layer for layer in summary(model).layers if len(layer.shape) == 3]
    assert stacks and all(layer.bits == 4 for layer in stacks)
    routers = {name: p for name, p in source.named_parameters() if ".router." in name or ".gate." in name}
    assert routers and all(torch.equal(model.get_parameter(name), p) for name, p in routers.items())
    assert model.get_memory_footprint() < 0.2 * source.get_memory_footprint()


def test_loading_packs_the_same_bytes_as_quantize(mixture):
    source, _, folder = mixture
    loaded, in_memory = load(folder).state_dict(), quantize(copy.deepcopy(source), LowBitConfig()).state_dict()
    assert loaded.keys() == in_memory.keys()
    assert all(torch.equal(loaded[key], in_memory[key]) for key in loaded)


def test_the_plan_and_the_reload_are_exact(mixture, tmp_path):
    _, inputs, folder = mixture
    model = load(folder)
    assert hf_lowbit.plan(folder, LowBitConfig(compute_dtype="float32")).weight_bytes == model.get_memory_footprint()
    again = load(saved(model, tmp_path, max_shard_size="100KB"))
    assert torch.equal(outputs(again, inputs), outputs(model, inputs))


def test_only_the_experts_that_got_the_token_are_multiplied(mixture, monkeypatch):
    _, inputs, folder = mixture
    model, used, matmul = load(folder), set(), backends.matmul
    stack = next(
        m.packed(name) for m in model.modules() for name, s in getattr(m, "slots", {}).items() if s.scheme.experts
    )

    def noting(rows, weight, *options):
        used.update([weight.data.data_ptr()] if len(rows) else [])
        return matmul(rows, weight, *options)

    monkeypatch.setattr(backends, "dequantize", lambda *_: pytest.fail("a weight was dequantized"))
    monkeypatch.setattr(backends.ops, "matmul", noting)
    monkeypatch.setattr(backends, "matmul", noting)
    outputs(model, {"input_ids": inputs["input_ids"][:1, :1]})
    assert sum(expert.data.data_ptr() in used for expert in stack.matrices()) == 2 < stack.scheme.experts


def test_gradients_pass_through_the_experts(mixture):
    _, _, folder = mixture
    model, embeddings = load(folder, int8_activations=False), torch.randn(2, 5, 128, requires_grad=True)
    ours, expected = (
        torch.autograd.grad(m(inputs_embeds=embeddings).logits.square().sum(), embeddings)[0]
        for m in (model, copy.deepcopy(model).dequantize())
    )
    assert relative_error(ours, expected) < 1e-4


def test_experts_stored_apart_are_never_stacked_or_cast(mixtral, monkeypatch):
    seen, pack_tensor = set(), loading.pack_tensor
    monkeypatch.setattr(loading, "pack_tensor", lambda w, t, s: seen.add((t.ndim, t.dtype)) or pack_tensor(w, t, s))
    assert load(mixtral[2], compute_dtype="bfloat16").dtype == torch.bfloat16
    assert seen == {(2, torch.float32)}


def test_a_missing_expert_is_named(mixtral, tmp_path):
    file = saved(mixtral[0], tmp_path) / "model.safetensors"
    tensors = {key: value for key, value in load_file(file).items() if "layers.1" not in key or "2.w3" not in key}
    save_file(tensors, tmp_path / "fewer")
    (tmp_path / "fewer").replace(file)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.gate_up_proj: it has 4 experts"):
        load(tmp_path)


@pytest.mark.parametrize("skipped", ["experts.down_proj", "experts.gate_up_proj"])
def test_one_projection_can_stay_in_float(mixtral, skipped):
    _, inputs, folder = mixtral
    model = load(folder, modules_to_not_convert=[skipped], int8_activations=False)
    assert len(model.model.layers[0].mlp.experts.slots) == 1
    assert relative_error(outputs(model, inputs), outputs(copy.deepcopy(model).dequantize(), inputs)) < 1e-4


def test_no_tokens_give_no_rows(mixtral):
    experts = next(module for module in load(mixtral[2]).modules() if isinstance(module, LowBitExperts))
    assert experts(torch.empty(0, 128), torch.empty(0, 2, dtype=torch.long), torch.empty(0, 2)).shape == (0, 128)
