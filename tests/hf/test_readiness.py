import itertools
import logging
import re

import pytest
import torch
from tiny import load, logits, relative_error, saved, tiny_model
from torch import nn
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig, plan, quantize, summary
from hf_lowbit.hf import loading
from hf_lowbit.planning import peak
from hf_lowbit.planning.capacity import USABLE_SHARE, capacity_for
from hf_lowbit.planning.machine import containers, hardware

AUTO = LowBitConfig("auto", compute_dtype="float32")
AUTO_GRID = AUTO.replace(codebook="grid")


def total_bytes(model):
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


def widths(model):
    return {layer.bits for layer in summary(model).layers}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny_model(hidden_size=128, intermediate_size=256, num_hidden_layers=4, max_position_embeddings=16)
    return saved(model, tmp_path_factory.mktemp("float"))


@pytest.fixture(autouse=True)
def no_fixed_cost(monkeypatch):
    """It would dwarf a tiny model."""
    monkeypatch.setattr(peak, "WORKING_BYTES", 0)


@pytest.fixture(scope="module")
def needs(folder):
    """By width: the bytes of the weights, and of the weights with the cache and activations."""
    found = plan(folder, LowBitConfig(compute_dtype="float32", codebook="grid"))
    running = found.kv_cache_bytes + found.activation_bytes
    return {option.bits: (option.weight_bytes, option.weight_bytes + running) for option in found.widths}


@pytest.fixture
def free_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(containers, "memory_left", lambda: int(size))


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_auto_takes_the_most_bits_that_leave_room_for_the_cache(folder, needs, free_memory, bits):
    free_memory(needs[bits][1] / USABLE_SHARE + 8)
    model = load(folder, bits="auto", codebook="grid")
    assert total_bytes(model) == needs[bits][0] == plan(folder, AUTO_GRID).weight_bytes
    assert model.config.quantization_config.bits == bits
    if bits > 2:
        free_memory(needs[bits][1] / USABLE_SHARE - 8)
        assert needs[bits - 1][0] <= total_bytes(load(folder, bits="auto")) < needs[bits][0]


def test_auto_spends_the_room_of_the_4_bit_grid_on_the_trellis(folder, needs, free_memory):
    free_memory(needs[4][1] / USABLE_SHARE + 8)
    model = load(folder, bits="auto")
    assert 0.98 * needs[4][0] <= total_bytes(model) == plan(folder, AUTO).weight_bytes <= needs[4][0]
    assert {layer.code for layer in summary(model).layers if layer.bits <= 4} == {"trellis"}


def test_auto_mixes_widths_to_fill_the_room_and_the_plan_agrees(folder, needs, free_memory, tmp_path):
    spare = (needs[4][0] - needs[3][0]) // 2
    free_memory((needs[3][1] + spare) / USABLE_SHARE + 1)
    model, found = load(folder, bits="auto"), plan(folder, AUTO)
    assert 0.98 * (needs[3][0] + spare) <= total_bytes(model) <= needs[3][0] + spare + 1
    assert (found.weight_bytes, found.fits, found.requested.mixed) == (total_bytes(model), True, True)
    assert torch.equal(logits(load(saved(model, tmp_path))), logits(model))


def test_auto_stays_within_max_size(folder, needs):
    assert needs[4][0] < total_bytes(load(folder, bits="auto", max_size=needs[5][0])) <= needs[5][0]
    with pytest.raises(ValueError, match="the smallest that this config can make the model"):
        load(folder, bits="auto", max_size=1000)


def test_auto_heeds_max_memory(folder, needs):
    limit = {"cpu": needs[4][1] + 8}
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=AUTO_GRID, device_map="auto", max_memory=limit
    )
    assert total_bytes(model) == needs[4][0]
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_an_automatic_map_counts_packed_sizes(folder, needs, tmp_path, caplog):
    def offloaded(source, limit):
        options = {"device_map": "auto", "max_memory": {"cpu": limit}, "offload_folder": tmp_path / "offload"}
        config = LowBitConfig(compute_dtype="float32")
        model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, **options)
        assert relative_error(logits(model), logits(whole)) < 1e-5
        return "disk" in getattr(model, "hf_device_map", {}).values()

    whole = load(folder)
    packed = saved(whole, tmp_path / "packed")
    assert not offloaded(folder, int(1.3 * needs[4][0])) and not offloaded(packed, int(1.3 * needs[4][0]))
    assert "offloaded" not in caplog.text
    assert offloaded(packed, int(0.7 * needs[4][0]))
    assert "offloaded" in caplog.text


def test_an_automatic_map_heeds_a_containers_limit(folder, needs, free_memory, tmp_path):
    packed = saved(load(folder), tmp_path / "packed")
    free_memory(0.8 * needs[4][0])
    model = AutoModelForCausalLM.from_pretrained(packed, device_map="auto", offload_folder=tmp_path / "offload")
    assert "disk" in model.hf_device_map.values()


def test_a_model_too_large_is_refused_unread_with_a_width_that_fits(folder, needs, free_memory, monkeypatch):
    free_memory(needs[3][1] / USABLE_SHARE + 8)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "pack_tensor", lambda *_: pytest.fail("a weight was read"))
        with pytest.raises(ValueError, match=r"does not fit.*bits=3 would fit"):
            load(folder, bits=8)
    assert total_bytes(load(folder, bits=3, codebook="grid")) == needs[3][0]


def test_where_no_width_fits_the_advice_is_to_offload(folder, needs, free_memory, tmp_path):
    packed = saved(load(folder), tmp_path)
    free_memory(needs[2][0] // 2)
    for source, bits, cause in ((folder, 4, "No width fits"), (folder, "auto", "no width"), (packed, 4, "not fit")):
        with pytest.raises(ValueError, match=f'{cause}.*device_map="auto"'):
            load(source, bits=bits)


def test_the_fullest_device_of_a_map_decides(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_count", lambda: 2)
    monkeypatch.setattr(hardware, "local_gpu", lambda index: hardware.Gpu("T4", (1000, 300)[index], 7.5))
    sizes = {"a.weight": 50, "b.x.weight": 25, "b.y.weight": 25}
    assert capacity_for(nn.Module(), sizes, {"a": 0, "b.x": "cuda:1", "b.y": "disk"}) == ("cuda:1", 300, 0.25)
    assert capacity_for(nn.Module(), sizes, "auto").free == 1300
    assert capacity_for(nn.Module(), sizes, "auto", {0: 450, "cpu": 10**9}).room == 450
    assert capacity_for(nn.Module(), sizes, {"": "disk"}) is None


def test_auto_in_memory_needs_no_config():
    assert widths(quantize(nn.Sequential(nn.Linear(64, 64)), LowBitConfig("auto"))) == {8}
    assert widths(quantize(tiny_model(), LowBitConfig("auto"))) == {8}


@pytest.mark.parametrize(("bits", "level"), [("auto", logging.WARNING), (8, logging.INFO)])
def test_one_line_says_what_was_chosen(folder, caplog, bits, level):
    with caplog.at_level(logging.INFO, "hf_lowbit"):
        load(folder, bits=bits)
    (record,) = (record for record in caplog.records if record.name == "hf_lowbit")
    assert record.levelno == level
    assert re.search(r"8 bits \(100%\), [\d.]+ KiB, computing in float32 on cpu$", record.getMessage())


def test_an_absurd_config_is_refused_before_it_is_built(folder):
    with pytest.raises(ValueError, match="above the limit of 1,024"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=LowBitConfig(), num_hidden_layers=10**6)
