import pytest
import torch
from tiny import load, logits, relative_error, saved, tiny_model
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from hf_lowbit.hf import job
from hf_lowbit.planning.machine import hardware


@pytest.fixture(autouse=True)
def float16_is_chosen(monkeypatch):
    """As on a GPU without bfloat16."""
    monkeypatch.setattr(job, "automatic_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(hardware, "instruction_sets", lambda: ("avx2",))


def loud_model(folder, top):
    """Its weights fit float16, and its first block puts out about `top` in one channel."""
    model = tiny_model(mlp_bias=True, attention_bias=True)
    block = model.model.layers[0]
    block.mlp.down_proj.bias.data[0] = block.self_attn.o_proj.bias.data[0] = top / 2
    return saved(model, folder)


@pytest.mark.parametrize(("top", "said"), [(1e5, "overflow"), (5e4, "of the 65504")])
def test_a_model_without_headroom_is_widened(tmp_path, caplog, top, said):
    folder = loud_model(tmp_path, top)
    model = load(folder, compute_dtype="auto")
    assert model.dtype == model.config.dtype == torch.float32
    assert relative_error(logits(model), logits(load(folder))) < 0.01
    assert said in caplog.text


def test_widening_to_bfloat16_keeps_float32_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_lowbit.hf.headroom.wider_than_float16", lambda _: torch.bfloat16)
    model = load(loud_model(tmp_path, 1e5), compute_dtype="auto")
    assert (model.dtype, model.model.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)
    assert model.get_input_embeddings()(torch.tensor([1])).dtype == torch.bfloat16
    assert relative_error(logits(model), logits(load(tmp_path))) < 0.05


def test_an_offloaded_model_is_widened_too(tmp_path):
    whole = load(loud_model(tmp_path / "float", 1e5))
    device_map = dict.fromkeys(
        ("model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    options = {"device_map": device_map | {"model.layers.0": "disk"}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(saved(whole, tmp_path / "packed"), **options)
    assert model.dtype == torch.float32
    assert relative_error(logits(model), logits(whole)) < 0.01


def test_a_packed_checkpoint_is_checked_too(tmp_path):
    folder = saved(load(loud_model(tmp_path / "float", 1e5)), tmp_path / "packed")
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float32


def test_a_model_with_headroom_keeps_float16_and_the_random_state(tmp_path, caplog):
    folder = loud_model(tmp_path, 1e3)
    state = torch.get_rng_state()
    assert load(folder, compute_dtype="auto").dtype == torch.float16
    assert torch.equal(torch.get_rng_state(), state)
    assert not caplog.text


def test_the_users_float16_is_left_alone(tmp_path):
    folder = loud_model(tmp_path, 1e5)
    by_dtype = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, quantization_config=LowBitConfig())
    assert by_dtype.dtype == load(folder, compute_dtype="float16").dtype == torch.float16


def test_a_model_that_cannot_be_probed_is_widened(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hf_lowbit.hf.headroom.example_inputs", lambda *_: {})
    folder = loud_model(tmp_path, 1e5)
    assert relative_error(logits(load(folder, compute_dtype="auto")), logits(load(folder))) < 0.01
    assert "could not be checked" in caplog.text
