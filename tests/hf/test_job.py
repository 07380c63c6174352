"""What loading must get right on every supported Transformers."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import load, saved, tiny_model
from transformers import AutoModel, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from hf_lowbit import LowBitConfig, compat, quantize
from hf_lowbit.hf.job import LoadJob


def test_the_job_ends_with_the_loading(tmp_path):
    for model in (load(saved(tiny_model(), tmp_path)), quantize(tiny_model())):
        assert model.hf_quantizer.job is None
        assert model.hf_quantizer.quantization_config is model.config.quantization_config


def test_parallelism_is_refused_by_name_where_transformers_cannot_carry_it(monkeypatch):
    monkeypatch.delattr("transformers.distributed.mixin.DistributedMixin._resolve_parallel_plans", raising=False)
    config = tiny_model().config
    config.distributed_config = DistributedConfig(tp_size=2)
    with pytest.raises(compat.UnsupportedVersion, match=f"tensor parallelism.*{re.escape(transformers.__version__)}"):
        LoadJob(LowBitConfig()).defer_dtype(config)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_tensor_of_the_wrong_shape_is_refused(tmp_path, packed, name):
    file = saved(quantize(tiny_model()) if packed else tiny_model(), tmp_path) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {name: torch.ones(1)}, file, {"format": "pt"})  # it would broadcast
    with pytest.raises((ValueError, RuntimeError), match=f"{name}|mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(tmp_path) if packed else load(tmp_path)


def test_renamed_float_tensors_get_the_compute_dtype(tmp_path):
    model = AutoModel.from_pretrained(saved(quantize(tiny_model()), tmp_path), dtype=torch.bfloat16)
    assert {p.dtype for p in model.parameters() if p.is_floating_point()} == {torch.bfloat16}


def test_a_weight_is_packed_before_any_cast_to_the_compute_dtype(tmp_path):
    folder = saved(tiny_model(), tmp_path)
    narrow, wide = (load(folder, compute_dtype=dtype).state_dict() for dtype in ("bfloat16", "float32"))
    packed = [key for key, tensor in wide.items() if not tensor.is_floating_point()]
    assert packed and all(torch.equal(narrow[key], wide[key]) for key in packed)
