import dataclasses
import json
import os
import shlex
from pathlib import Path

import pytest
import torch
from published import TEXT, fails, files_in, float_checkpoint, succeeds
from safetensors.torch import load_file
from tiny import load, logits, saved, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, T5Config

from hf_lowbit_cli.evaluate.quality import load_computing_in_float32, measure_quality, read_windows


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    float_checkpoint("float")
    Path("text.txt").write_text(TEXT)


def test_the_figures_in_the_card_are_those_of_the_saved_checkpoint():
    report = json.loads(succeeds("quantize", "float", "out", "--eval", "text.txt", "--json"))
    models = (AutoModelForCausalLM.from_pretrained(name) for name in ("out", "float"))
    quality = measure_quality(*models, read_windows("text.txt", AutoTokenizer.from_pretrained("out")))
    assert report["evaluation"] == dataclasses.asdict(quality) and quality.kl_divergence > 0
    assert report["bytes"] == os.path.getsize("out/model.safetensors")
    card = Path("out/README.md").read_text()
    assert f"| Perplexity | {quality.perplexity:.3f} | {quality.float_perplexity:.3f} |" in card
    assert f"{quality.window_tokens} tokens of text.txt" in card


@pytest.mark.parametrize("code", [["--portable"], ["--codebook", "trellis"]], ids=["portable", "trellis"])
def test_the_command_in_the_card_makes_the_same_checkpoint(code):
    options = ["--bits", 3, "--group-size", 64, "--embedding-bits", "none", "--skip", "*.0.mlp", *code]
    succeeds("quantize", "float", *options, "out", "--overrides", '{"q_proj": {"bits": 8}}')
    command = shlex.split(Path("out/README.md").read_text().split("```sh")[1].split("```")[0])
    succeeds(*[{"MODEL": "float", "OUT": "again/out"}.get(word, word) for word in command[1:]])
    assert files_in("again/out") == files_in("out")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_float_layers_keep_the_source_s_dtype_on_any_machine(dtype):
    succeeds("quantize", saved(tiny_model().to(dtype), "source"), "out")
    assert load_file("out/model.safetensors")["model.norm.weight"].dtype == dtype


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_the_reference_model_gives_float32_s_logits(model_type):
    saved(tiny_model(model_type).bfloat16(), "source")
    lean = load_computing_in_float32("source")
    assert torch.equal(logits(lean), logits(AutoModelForCausalLM.from_pretrained("source", dtype=torch.float32)))
    assert {parameter.dtype for parameter in lean.parameters()} == {torch.bfloat16}


def test_a_failed_measurement_keeps_the_checkpoint(monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError("no room for the float model")

    monkeypatch.setattr("hf_lowbit_cli.evaluate.quality.measure_quality", out_of_memory)
    assert "The checkpoint is whole" in fails("quantize", "float", "out", "--eval", "text.txt")
    assert torch.equal(logits(load("out")), logits(load("float")))
    assert "Not measured" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("float", "name the folder to write"),
        ("./absent out", "neither a folder nor a Hub id"),
        ("float out --private", "need --push-to-hub"),
        ("float out --eval absent.txt", "cannot read absent.txt"),
        ("float out --eval float/model.safetensors", "UTF-8"),
        ("t5 out --eval text.txt", "causal language model"),
        ("float out --max-shard-size big", "shard size"),
        ("float out --bits 9", "bits must be"),
        ("float out --hardware t4", "need --dry-run"),
        ("packed out", "already quantized"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(arguments, message):
    T5Config().save_pretrained("t5")
    saved(load("float"), "packed")
    before = sorted(os.listdir())
    assert message in fails("quantize", *arguments.split()) and sorted(os.listdir()) == before


def test_a_dry_run_plans_and_writes_nothing():
    plan = json.loads(succeeds("quantize", "float", "out", "--dry-run", "--json"))
    assert plan["parameters"] == tiny_model().num_parameters() and not os.path.exists("out")
