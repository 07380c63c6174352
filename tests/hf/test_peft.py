import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from tiny import TOKENS, load, logits, relative_error, saved, tiny_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_lowbit import LowBitConfig, quantize, summary
from hf_lowbit.nn import PackedModule

pytestmark = pytest.mark.filterwarnings("ignore:A packed weight was written to")

MERGE_ERROR = 1e-4
"""Merged against unmerged logits, in float32 with `int8_activations=False`."""
METHODS = {
    "lora": dict(target_modules="all-linear"),
    "dora": dict(target_modules=["q_proj", "down_proj"], use_dora=True),
    "embeddings": dict(target_modules=["embed_tokens", "lm_head"]),
    "modules_to_save": dict(target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"]),
    "trainable_tokens": dict(target_modules=["q_proj"], trainable_token_indices=TOKENS[0, :3].tolist()),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tiny_model(), tmp_path_factory.mktemp("llama"))


def exact(folder, **fields):
    return load(folder, int8_activations=False, **fields)


def train(model, steps=3):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(steps):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def adapted(model, **fields):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **fields))


def packed_layers(model):
    return sum(isinstance(module, PackedModule) for module in model.modules())


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_trains_as_on_float_then_saves_reloads_and_merges(folder, tmp_path, method):
    base = exact(folder)
    before, layers = logits(base), packed_layers(base)
    on_float = train(adapted(copy.deepcopy(base).dequantize(), **METHODS[method]))
    model = train(adapted(base, **METHODS[method]))
    trained = logits(model)
    assert packed_layers(model) == layers
    assert relative_error(trained, before) > 0.03
    assert relative_error(trained, logits(on_float)) < 2e-3

    again = peft.PeftModel.from_pretrained(exact(folder), saved(model, tmp_path / "adapter"))
    assert torch.equal(logits(again), trained)
    merged = again.merge_and_unload()
    assert relative_error(logits(merged), trained) < MERGE_ERROR
    assert torch.equal(logits(exact(saved(merged, tmp_path / "merged"))), logits(merged))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_into_conv1d_can_be_undone(tmp_path, safe_merge):
    base = exact(saved(tiny_model("gpt2"), tmp_path))
    before = logits(base)
    model = train(adapted(base, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True))
    trained = logits(model)
    model.merge_adapter(safe_merge=safe_merge)
    assert relative_error(logits(model), trained) < MERGE_ERROR < relative_error(trained, before)
    model.unmerge_adapter()
    with model.disable_adapter():
        assert relative_error(logits(model), before) < MERGE_ERROR


def test_a_merged_model_is_packed_again_by_quantize(folder):
    base = exact(folder, bits=8)
    layers, model = packed_layers(base), train(adapted(base, **METHODS["lora"]))
    trained = logits(model)
    with pytest.warns(UserWarning, match="float layer again"):
        merged = model.merge_and_unload()
    assert packed_layers(merged) < layers == packed_layers(quantize(merged, LowBitConfig(8)))
    assert relative_error(logits(merged), trained) < 0.02


def test_unloading_leaves_the_model_packed(folder):
    base = exact(folder)
    before, layers = logits(base), packed_layers(base)
    unloaded = train(adapted(base, **METHODS["lora"])).unload()
    assert packed_layers(unloaded) == layers and torch.equal(logits(unloaded), before)


def test_the_backward_pass_keeps_no_float_weight(folder):
    model, shapes = adapted(load(folder), **METHODS["lora"]), set()
    weights = {
        order(layer.shape) for layer in summary(model).layers if layer.bits for order in (tuple, lambda s: s[::-1])
    }

    def note(tensor):
        shapes.update([tuple(tensor.shape)] if tensor.is_floating_point() else [])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(TOKENS, labels=TOKENS).loss.backward()
    assert shapes and not shapes & weights


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "olmo"])
def test_preparing_for_kbit_training_widens_the_packed_layers_too(tmp_path, model_type):
    base = exact(saved(tiny_model(model_type), tmp_path), compute_dtype="bfloat16")
    model = train(adapted(peft.prepare_model_for_kbit_training(base), target_modules="all-linear"))
    assert model.get_input_embeddings()(TOKENS).dtype == torch.float32
    trained = logits(model)
    assert relative_error(logits(model.merge_and_unload()), trained) < MERGE_ERROR


def test_the_adapter_methods_of_transformers(folder, tmp_path):
    model = exact(folder)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    trained = logits(train(model))
    again = exact(folder)
    assert relative_error(logits(again), trained) > 0.03
    again.load_adapter(saved(model, tmp_path))
    assert torch.equal(logits(again), trained)
    assert torch.equal(logits(exact(tmp_path)), trained)  # the adapter's folder names its base model


def test_quantize_refuses_a_model_with_adapters():
    with pytest.raises(ValueError, match="has PEFT adapters"):
        quantize(adapted(tiny_model(), **METHODS["lora"]), LowBitConfig())


def test_lora_on_experts_needs_them_in_float(tmp_path):
    folder = saved(tiny_model("mixtral"), tmp_path)
    fields = dict(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.warns(RuntimeWarning, match=r"experts\.down_proj.* no parameter was matched"):
        adapted(load(folder), **fields)
    model = train(adapted(exact(folder, modules_to_not_convert=["experts"]), **fields))
    assert any("experts" in name and "lora_B" in name and p.any() for name, p in model.named_parameters())


def test_the_trainer_refuses_a_packed_model_with_no_adapter(folder, tmp_path):
    with pytest.raises(ValueError, match="purely quantized"):
        Trainer(load(folder), TrainingArguments(tmp_path, report_to=[]))


def test_the_loss_falls_under_the_trainer_with_checkpointing(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = AutoTokenizer.from_pretrained(name)("The harbour of Velmora opens on the ninth tide.").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=LowBitConfig(4))
    layers, model = packed_layers(model), adapted(model, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    arguments = TrainingArguments(
        tmp_path,
        max_steps=6,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]
    assert packed_layers(model) == layers


@pytest.mark.filterwarnings("error:A packed weight was written to")
def test_a_second_adapter_brings_its_own_head(folder, tmp_path):
    first = train(adapted(exact(folder), **METHODS["modules_to_save"]))
    model = copy.deepcopy(adapted(exact(folder), **METHODS["modules_to_save"]))
    model.load_adapter(saved(first, tmp_path), "second")
    model.set_adapter("second")
    assert torch.equal(logits(model.eval()), logits(first))


def test_an_adapter_saved_by_transformers_holds_no_packed_bytes(folder, tmp_path):
    model = exact(folder)
    model.add_adapter(peft.LoraConfig(**METHODS["embeddings"]))
    stored = load_file(saved(model, tmp_path) / "adapter_model.safetensors")
    assert len(stored) == 4 and all(tensor.is_floating_point() for tensor in stored.values())


def test_a_wrapped_model_s_state_dict_can_leave_out_the_frozen_weights(folder, tmp_path):
    model = exact(folder)
    model.add_adapter(peft.LoraConfig(**METHODS["lora"]))
    wrapped = torch.nn.Sequential(model)
    state = get_model_state_dict(wrapped, options=StateDictOptions(ignore_frozen_params=True))
    assert state.keys() == {name for name, parameter in wrapped.named_parameters() if parameter.requires_grad}
    torch.save(wrapped.state_dict(), tmp_path / "state.pt")
    assert vars(torch.load(tmp_path / "state.pt", weights_only=True)) == vars(wrapped.state_dict()) != {}
