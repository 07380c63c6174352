"""A model that holds packed layers, and is not the one that was packed, reloads exactly or refuses to save."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from published import float_checkpoint
from safetensors.torch import save_file
from tiny import TOKENS, load, logits, saved, tiny_model
from transformers import Trainer, TrainingArguments

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.nn.modules import packed_schemes

REFUSED = "holds layers packed by hf_lowbit"


def test_a_diffusers_transformer(tmp_path):
    from diffusers import FluxTransformer2DModel

    sizes = dict(attention_head_dim=32, num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32)
    model = quantize(FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes))
    for twin in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=f"FluxTransformer2DModel: it {REFUSED}"):
            twin.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_diffusers_pipeline_saves_a_packed_encoder_as_the_variant_asked_for(tmp_path):
    from diffusers import DiffusionPipeline

    class Pipeline(DiffusionPipeline):
        def __init__(self, text_encoder):
            self.register_modules(text_encoder=text_encoder)

    Pipeline(quantize(tiny_model())).save_pretrained(tmp_path, variant="b4")
    assert [path.name for path in tmp_path.glob("text_encoder/*.safetensors")] == ["model.b4.safetensors"]


def test_a_sentence_transformer(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    model = SentenceTransformer(str(float_checkpoint(tmp_path / "float")), device="cpu")
    model.tokenizer.pad_token = "w0"
    quantize(model).append(Dense(96, 64))
    model.save(str(tmp_path / "exact"), create_model_card=False)
    reloaded = SentenceTransformer(str(tmp_path / "exact"), device="cpu", model_kwargs={"dtype": torch.float32})
    assert (reloaded.encode(["w5 w6 w7"]) == model.encode(["w5 w6 w7"])).all()

    quantize(model[-1])
    with pytest.raises(ValueError, match=f"SentenceTransformer: it {REFUSED}"):
        model.save(str(tmp_path / "dense"), create_model_card=False)
    with pytest.raises(ValueError, match=f"Dense: it {REFUSED}"):
        model[-1].save(str(tmp_path / "dense"))
    assert not (tmp_path / "dense").exists()
    whole = SentenceTransformer(str(tmp_path / "float"), device="cpu").append(Dense(96, 64))
    with pytest.raises(ValueError, match=f"SentenceTransformer: it {REFUSED}"):
        quantize(whole).save(str(tmp_path / "whole"))
    assert not (tmp_path / "whole").exists()


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp"])
def test_the_model_around_a_packed_part(tmp_path, part):
    model = tiny_model()
    quantize(model.get_submodule(part))
    for twin in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match=f"LlamaForCausalLM: it {REFUSED}"):
            twin.save_pretrained(tmp_path, state_dict=twin.state_dict())
    assert not list(tmp_path.iterdir())
    assert torch.equal(logits(load(saved(quantize(model), tmp_path))), logits(model))


def test_layers_moved_into_another_model_until_they_are_float_again(tmp_path):
    packed, other = quantize(tiny_model()), tiny_model()
    other.model.layers = packed.model.layers
    with pytest.raises(ValueError, match=REFUSED):
        other.save_pretrained(tmp_path)
    packed.dequantize()
    assert torch.equal(logits(type(other).from_pretrained(saved(other, tmp_path))), logits(other))
    assert b"hf_lowbit" not in pickle.dumps(other)


@pytest.mark.parametrize(
    "pack",
    [
        lambda model: quantize(model.model),
        lambda model: quantize(model.model.layers[0].mlp),
        lambda model: setattr(model.model, "layers", quantize(tiny_model()).model.layers),
        lambda model: model.model.layers.__setitem__(0, quantize(tiny_model()).model.layers[0]),
        lambda model: (model.model.layers.pop(0), model.model.layers.insert(0, quantize(tiny_model()).model.layers[0])),
        lambda model: (model.model.layers.pop(1), model.model.layers.append(quantize(tiny_model()).model.layers[1])),
    ],
)
def test_a_parent_that_torch_never_announced_keeps_the_float_weights_in_its_folder(tmp_path, pack):
    model = copy.deepcopy(tiny_model())  # as one that was built before the import
    before = (saved(model, tmp_path) / "model.safetensors").read_bytes()
    pack(model)
    for options in ({}, {"state_dict": model.state_dict()}):
        with pytest.raises(ValueError, match=REFUSED):
            model.save_pretrained(tmp_path, **options)
    assert (tmp_path / "model.safetensors").read_bytes() == before

    torch.save(copy.deepcopy(model.state_dict()), tmp_path / "copy.pt")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    save_file({key: tensor.contiguous() for key, tensor in model.model.state_dict(prefix="a.").items()}, tmp_path / "a")
    twin = copy.deepcopy(model)
    for state in (model.state_dict(), torch.load(tmp_path / "copy.pt"), torch.load(tmp_path / "state.pt")):
        twin.load_state_dict(state)
        assert torch.equal(logits(twin), logits(model))
    whole = copy.deepcopy(quantize(model))
    assert torch.equal(logits(load(saved(whole, tmp_path / "whole"))), logits(model))


def test_an_adapter_around_a_packed_part_is_saved(tmp_path):
    import peft

    model = copy.deepcopy(tiny_model())
    quantize(model.model)
    (tuned := peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))).save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").is_file()
    with pytest.raises(ValueError, match=REFUSED):
        tuned.unload().save_pretrained(tmp_path / "whole")


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = quantize(tiny_model().model), torch.nn.Linear(96, 1)

    def forward(self, input_ids, labels):
        return {"loss": self.head(self.body(input_ids).last_hidden_state).square().mean()}


def trainer_of(model, folder):
    arguments = TrainingArguments(folder, max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    return Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS])


def test_a_trainer_s_checkpoint_is_refused_or_resumes_exactly(tmp_path):
    outer = tiny_model()
    quantize(outer.model)
    with pytest.raises(ValueError, match=REFUSED):
        trainer_of(outer, tmp_path / "outer").train()

    trained, resumed = Scorer(), Scorer()
    trainer_of(trained, tmp_path).train()
    trainer_of(resumed, tmp_path)._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
    assert torch.equal(resumed(TOKENS, None)["loss"], trained(TOKENS, None)["loss"])
    assert not torch.equal(Scorer()(TOKENS, None)["loss"], trained(TOKENS, None)["loss"])


def test_the_saving_methods_do_not_keep_a_model_alive():
    gc.disable()
    try:
        references = [weakref.ref(quantize(tiny_model())), weakref.ref(quantize(tiny_model().model.layers[0]))]
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_one_model_s_settings_do_not_pass_to_another_beside_it():
    narrow, other = quantize(tiny_model(), LowBitConfig(3)), tiny_model("qwen2")
    before = packed_schemes(narrow)
    narrow.model.layers[0].mlp.up_proj.unpack("weight")
    quantize(torch.nn.ModuleList([narrow, other]))
    assert packed_schemes(other) == packed_schemes(quantize(torch.nn.ModuleList([tiny_model("qwen2")]))[0])
    assert packed_schemes(narrow) == before
