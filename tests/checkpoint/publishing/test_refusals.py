import copy
import json
import pickle
import shutil

import pytest
import torch
from published import files_in, float_checkpoint
from safetensors.torch import save_file
from tiny import load, logits, saved, tiny_model
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

from hf_lowbit import LowBitConfig, quantize


@pytest.fixture
def source(tmp_path):
    return saved(tiny_model(), tmp_path / "float")


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_part_of_a_packed_model_is_saved_only_once_it_is_float(source, tmp_path, clone):
    model = clone(load(source))
    with pytest.raises(ValueError, match="cannot save `model` apart"):
        model.model.save_pretrained(tmp_path / "body")
    assert not (tmp_path / "body").exists()
    body = AutoModel.from_pretrained(saved(model.dequantize().model, tmp_path / "body"))
    assert torch.equal(body.layers[1].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight)


@pytest.mark.parametrize("packed_source", [False, True])
def test_an_offloaded_model_is_not_saved_over_the_files_that_it_reads(source, tmp_path, packed_source):
    folder = saved(load(source), tmp_path / "packed", max_shard_size="20KB") if packed_source else source
    before = files_in(folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=LowBitConfig(compute_dtype="float32"),
        device_map={"model": "disk", "lm_head": "cpu"},
        offload_folder=tmp_path / "offload",
    )
    with pytest.raises(ValueError, match="offloaded to disk are read from it"):
        model.save_pretrained(folder / ".." / folder.name)
    assert files_in(folder) == before


def test_a_variant_does_not_replace_the_config_of_other_weights(source, tmp_path):
    packed = saved(load(source), tmp_path / "packed")
    for folder, cause in ((source, "holds a float model"), (packed, r"would no longer describe model\.safetensors")):
        before = files_in(folder)
        with pytest.raises(ValueError, match=cause):
            load(source, bits=3).save_pretrained(folder, variant="small")
        assert files_in(folder) == before
    model = load(packed)
    model.model.norm.weight.data *= 2
    model.save_pretrained(packed, variant="tuned")
    tuned = AutoModelForCausalLM.from_pretrained(packed, variant="tuned", dtype=torch.float32)
    assert torch.equal(logits(tuned), logits(model)) and torch.equal(logits(load(packed)), logits(load(source)))


def test_weights_that_we_did_not_pack_are_never_replaced(source, tmp_path):
    model, state = load(source), tiny_model().state_dict()
    folders = {name: shutil.copytree(source, tmp_path / name) for name in ("pickled", "bare", "relabelled", "other")}
    (folders["pickled"] / "model.safetensors").unlink()
    torch.save(state, folders["pickled"] / "pytorch_model.bin")
    (folders["bare"] / "config.json").unlink()
    model.config.save_pretrained(folders["relabelled"])
    save_file({"q_proj.weight_packed": torch.ones(4, 4, dtype=torch.int32)}, folders["other"] / "model.safetensors")
    (folders["other"] / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "other"}}))
    (tmp_path / "link").symlink_to(source)
    saved(tiny_model(), tmp_path / "sharded", max_shard_size="60kB")
    saved(tiny_model(), tmp_path / "variant", variant="fp32")
    (shutil.copytree(source, tmp_path / "named") / "model.safetensors").rename(tmp_path / "named/weights.safetensors")
    before = files_in(tmp_path)
    for name in (*folders, "float", "link", "sharded", "variant", "named"):
        for variant in (None, "fp32"):
            with pytest.raises(ValueError, match="holds a float model or another tool's"):
                model.save_pretrained(tmp_path / name, variant=variant)
    trainer = Trainer(tiny_model(), TrainingArguments(source, use_cpu=True, report_to=[]))
    trainer.model = model  # as after merging and packing
    with pytest.raises(ValueError, match="holds a float model"):
        trainer.save_model()
    assert files_in(tmp_path) == before
    assert torch.equal(logits(load(saved(model, source / "packed"))), logits(model))


def test_a_sentence_transformer_does_not_replace_its_float_weights(tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(float_checkpoint(tmp_path / "float")), device="cpu").save(
        folder := str(tmp_path / "pipeline"), create_model_card=False
    )
    before = files_in(folder)
    with pytest.raises(ValueError, match="holds a float model"):
        quantize(SentenceTransformer(folder, device="cpu")).save(folder)
    assert files_in(folder) == before


def test_our_own_checkpoint_is_replaced_even_if_it_is_damaged(source, tmp_path):
    model, folder = load(source), tmp_path / "packed"
    model.config.save_pretrained(folder)
    for damage in (
        lambda: (folder / "config.json").unlink(),
        lambda: [path.write_bytes(b"") for path in folder.glob("*.safetensors")],
        lambda: [path.unlink() for path in sorted(folder.glob("*.safetensors"))[1:]],
    ):
        model.save_pretrained(folder, max_shard_size="20kB")
        damage()
    assert torch.equal(logits(load(saved(model, folder))), logits(model))


def test_a_merged_model_is_not_saved_beside_its_adapter(source, tmp_path):
    import peft

    tuned = peft.get_peft_model(load(source), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    before = files_in(folder := saved(tuned, tmp_path / "adapter"))
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        quantize(tuned.merge_and_unload()).save_pretrained(folder)
    assert files_in(folder) == before


def test_a_state_dict_that_would_be_ignored_is_refused(source, tmp_path):
    model, folder = load(source), tmp_path / "packed"
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for other in (state | {"model.norm.weight": 2 * state["model.norm.weight"]}, tiny_model().state_dict()):
        with pytest.raises(ValueError, match="state_dict differs"):
            model.save_pretrained(folder, state_dict=other)
    assert not folder.exists()
    assert torch.equal(logits(load(saved(model, folder, state_dict=state))), logits(model))
