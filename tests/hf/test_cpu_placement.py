"""On a machine whose accelerator has no kernels of ours. Only its presence is mocked."""

import copy
import pickle

import peft
import pytest
import torch
from published import float_checkpoint
from tiny import load, logits, saved, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline, pipelines

from hf_lowbit import backends, quantize, summary
from hf_lowbit.backends import selection
from hf_lowbit.formats.scheme import Scheme

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="pipelines go to the GPU, which has kernels")


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(pipelines.base, "is_torch_mps_available", lambda: True)


def test_a_pipeline_stays_on_the_cpu_kernels(mac, tmp_path):
    name = float_checkpoint(tmp_path)
    packed = load(name)
    for model in (packed, copy.deepcopy(packed).to(torch.bfloat16), pickle.loads(pickle.dumps(packed))):
        chat = pipeline("text-generation", model=model, tokenizer=AutoTokenizer.from_pretrained(name))
        assert chat.device.type == "cpu" and chat("w5 w6", max_new_tokens=2)[0]["generated_text"].startswith("w5 w6")
        assert {layer.backend for layer in summary(model).layers} == {"cpu"}


def test_an_automatic_map_stays_too(tmp_path):
    packed = saved(quantize(tiny_model()), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(packed, device_map="auto", max_memory={"mps": 2**30})
    assert model.device.type == "cpu"


@pytest.mark.filterwarnings("error:.*offload")
def test_the_model_does_not_pass_for_an_offloaded_one(mac, tmp_path):
    packed = saved(quantize(tiny_model()), tmp_path / "packed")
    tuned = peft.get_peft_model(load(packed), peft.LoraConfig(init_lora_weights=False))
    adapter, direct = saved(tuned, tmp_path / "adapter"), load(packed)
    direct.load_adapter(str(adapter))
    for model in (direct, peft.PeftModel.from_pretrained(load(packed), adapter, torch_device="cpu")):
        assert torch.equal(logits(model), logits(tuned))


def test_the_map_ends_with_a_move_or_with_the_packing(mac):
    model = quantize(tiny_model())
    assert not hasattr(copy.deepcopy(model).to("meta"), "hf_device_map") and model.hf_device_map
    assert not hasattr(model.dequantize(), "hf_device_map")


def test_a_model_that_is_moved_there_says_that_it_is_slow():
    selection.forget()
    with pytest.warns(UserWarning, match="no kernels for mps"):
        backends.choose(Scheme.for_shape((32, 64), 4), torch.device("mps"), torch.float32, "auto")
