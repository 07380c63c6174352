import copy
import pickle

import pytest
import torch
from published import files_in
from tiny import load, logits, saved, tiny_model
from transformers import AutoModel, AutoModelForCausalLM

from hf_lowbit import LowBitConfig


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
    for folder in (source, packed):
        before = files_in(folder)
        with pytest.raises(ValueError, match=r"would no longer describe model\.safetensors"):
            load(source, bits=3).save_pretrained(folder, variant="small")
        assert files_in(folder) == before
    model = load(packed)
    model.model.norm.weight.data *= 2
    model.save_pretrained(packed, variant="tuned")
    tuned = AutoModelForCausalLM.from_pretrained(packed, variant="tuned", dtype=torch.float32)
    assert torch.equal(logits(tuned), logits(model)) and torch.equal(logits(load(packed)), logits(load(source)))


def test_a_state_dict_that_would_be_ignored_is_refused(source, tmp_path):
    model, folder = load(source), tmp_path / "packed"
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for other in (state | {"model.norm.weight": 2 * state["model.norm.weight"]}, tiny_model().state_dict()):
        with pytest.raises(ValueError, match="state_dict differs"):
            model.save_pretrained(folder, state_dict=other)
    assert not folder.exists()
    assert torch.equal(logits(load(saved(model, folder, state_dict=state))), logits(model))
