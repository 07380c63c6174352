import dataclasses

import pytest
import torch
from tiny import saved, tiny_model
from torch import bfloat16, float16, float32
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from hf_lowbit import LowBitConfig, pick_precision
from hf_lowbit.backends import gpus
from hf_lowbit.planning.machine import hardware
from hf_lowbit.planning.machine.described import resolve_hardware
from hf_lowbit.planning.recipe.precision import choose_precision

CAPABILITIES = (5.2, 6.0, 7.5, 8.0, 9.0)
USUAL = [float32, float16, float16, bfloat16, bfloat16]
PREFERS_FLOAT16 = [float32, float16, float16, float16, float16]
OVERFLOWS = [float32, float32, float32, bfloat16, bfloat16]


def choices(name_or_config):
    return [pick_precision(name_or_config, capability) for capability in CAPABILITIES]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, PREFERS_FLOAT16) for name in ("Qwen/Qwen2-7B", "QWEN2.5-0.5B", "microsoft/Phi-3-mini", "phi_3.5")),
        *((name, USUAL) for name in ("microsoft/phi-4", "Mistral-7B", "Llama-2-7b", "Meta-Llama-3-8B", "Qwen3-8B")),
        *((name, OVERFLOWS) for name in ("google/gemma-2-9b", "CodeGemma-2b", "google/flan-t5-xl", "google/mT5-base")),
        *((name, USUAL) for name in ("gpt5-student", "checkpoint500", "delphi-3", "microsoft/speecht5_tts")),
        ("qwen2.5-from-phi-4", PREFERS_FLOAT16),
        ("qwen2-from-mistral", USUAL),
        ("t5-from-qwen2.5", OVERFLOWS),
        ("/experiments/qwen2/llama-3-baseline", USUAL),
        ("/hub/models--Qwen--Qwen2-7B/snapshots/0a1b", PREFERS_FLOAT16),
        pytest.param("/deep" * 2000 + "/gemma-2", OVERFLOWS, id="long path"),
    ],
)
def test_by_name(name, expected):
    assert choices(name) == expected


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("qwen2", {}, PREFERS_FLOAT16),
        ("qwen2_moe", {}, PREFERS_FLOAT16),
        ("llava", {"text_config": {"model_type": "qwen2"}}, PREFERS_FLOAT16),
        ("phi3", {}, PREFERS_FLOAT16),
        ("phi3", {"vocab_size": 100352}, USUAL),
        ("llama", {}, USUAL),
        *((model_type, {}, OVERFLOWS) for model_type in ("gemma", "gemma3", "paligemma", "t5", "umt5")),
    ],
)
def test_a_renamed_folder_gets_its_familys_choice(tmp_path, model_type, fields, expected):
    config = AutoConfig.for_model(model_type, **fields)
    config.save_pretrained(folder := tmp_path / "my-qwen2.5-gemma-mix")
    assert choices(config) == choices(folder) == choices(str(folder)) == expected


@pytest.mark.parametrize("written", [(7, 5), [7, 5], "7.5", "sm_75", 7])
def test_spellings_of_a_capability(written):
    assert pick_precision("llama-3", written) == float16


@pytest.mark.parametrize("bad", [-1, "-1", "fast", "", float("nan"), float("inf"), True, (8,), (8, -1), 75, 1j])
def test_a_bad_capability(bad):
    with pytest.raises(ValueError, match="compute capability must be a number"):
        pick_precision("llama-3", bad)


@pytest.mark.parametrize(("bad", "cause"), [("", "empty"), ("  ", "empty"), ("a\0b", "NUL"), (None, "not NoneType")])
def test_a_bad_name(bad, cause):
    with pytest.raises(ValueError, match=cause):
        pick_precision(bad, 8.0)


def test_bitblas_draws_float16_only_where_it_serves_and_the_family_is_safe(monkeypatch):
    monkeypatch.setattr(gpus, "is_installed", lambda package: True)
    monkeypatch.setattr(gpus, "find_nvcc", lambda: "nvcc")

    def dtype(model_type, gpus, **fields):
        here = dataclasses.replace(resolve_hardware({"gpus": gpus}), described=False)
        return choose_precision(AutoConfig.for_model(model_type), LowBitConfig(**fields), here).dtype

    assert dtype("llama", ["A10"]) == float16
    assert dtype("gemma2", ["A10"]) == bfloat16
    assert dtype("llama", ["A10"], bits=3) == dtype("llama", ["A10"], backend="triton") == bfloat16
    assert dtype("llama", ["A10", "H100"]) == bfloat16
    assert dtype("llama", ["H100", "T4"]) == float16


@pytest.mark.parametrize(("instructions", "expected"), [(("avx2",), float32), (("avx512_bf16",), float32)])
def test_from_pretrained_computes_in_float32_on_any_processor(tmp_path, monkeypatch, instructions, expected):
    monkeypatch.setattr(hardware, "instruction_sets", lambda: instructions)
    folder = saved(tiny_model().half(), tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=LowBitConfig())
    assert model.dtype == model.config.dtype == pick_precision(folder, None) == expected
    reopened = AutoModelForCausalLM.from_pretrained(saved(model.to(float16), tmp_path / "packed"))
    assert reopened.dtype == expected


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, LlamaForCausalLM])
def test_the_users_dtype_wins_even_when_it_is_the_checkpoints(tmp_path, loader):
    folder = saved(tiny_model().bfloat16(), tmp_path)

    def loaded(compute_dtype="auto", **options):
        config = LowBitConfig(compute_dtype=compute_dtype)
        return loader.from_pretrained(folder, quantization_config=config, **options).dtype

    assert loaded(dtype="auto") == float32
    assert loaded(dtype=torch.bfloat16) == loaded(dtype="bfloat16") == bfloat16
    assert loaded("float16") == loaded("float16", dtype=float32) == float16
