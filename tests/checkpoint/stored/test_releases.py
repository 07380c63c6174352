"""What users stored with each release, beside checkpoints, keeps opening. `add_release.py` wrote the files."""

import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import TOKENS, load, logits, relative_error, saved, tiny_model

from hf_lowbit import LowBitConfig, plan, quantize, summary

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("release", sorted((HERE / "releases").iterdir()), ids=lambda path: path.name)


def assert_gives_the_recorded_logits(model, release, name):
    expected = load_file(release / "expected.safetensors")
    assert relative_error(logits(model, expected["tokens"]), expected[name]) < 1e-5


def pickle_of(release):
    with safe_open(release / "expected.safetensors", "pt") as opened:
        if Version(transformers.__version__) < Version(opened.metadata()["transformers"]):
            pytest.skip("a pickle holds Transformers' own objects, and this Transformers is older than they are")
    return release / "pickled.pt"


def test_a_state_dict(release):
    other = tiny_model("mixtral", num_hidden_layers=1, initializer_range=0.1)
    model = quantize(other, LowBitConfig(int8_activations=False))
    model.load_state_dict(torch.load(release / "state_dict.pt"))
    assert_gives_the_recorded_logits(model, release, "state_dict")


def test_an_adapter_that_targets_the_head(release):
    model = PeftModel.from_pretrained(load(HERE / "v1" / "mixed", int8_activations=False), release / "adapter")
    assert_gives_the_recorded_logits(model, release, "adapter")


def test_a_pickled_model_runs_generates_and_saves(release, tmp_path):
    model = torch.load(pickle_of(release), weights_only=False)["model"]
    assert_gives_the_recorded_logits(model, release, "pickled")
    reloaded = load(saved(model, tmp_path), int8_activations=False)
    assert_gives_the_recorded_logits(reloaded, release, "pickled")
    assert torch.equal(*(one.generate(TOKENS[:1], max_new_tokens=4, do_sample=False) for one in (model, reloaded)))
    assert summary(model) == summary(reloaded) and model.num_parameters() == reloaded.num_parameters()
    assert_gives_the_recorded_logits(model.dequantize(), release, "pickled")


def test_other_pickled_things(release):
    stored = torch.load(pickle_of(release), weights_only=False)
    assert stored["config"] == LowBitConfig(3)
    assert stored["plan"].to_dict()["hardware"]["gpus"][0]["name"] == "T4" and "Recommended" in str(stored["plan"])
    heard = stored["speech"](torch.ones(1, 4, 8), decoder_input_ids=torch.tensor([[1]])).logits
    assert heard.dtype == torch.bfloat16 and heard.isfinite().all()


def test_a_pickle_opens_before_the_package_is_imported(release):
    code = "import sys, torch; assert torch.load(sys.argv[1], weights_only=False)['config'].bits == 3"
    subprocess.run([sys.executable, "-c", code, pickle_of(release)], check=True)


def test_a_new_pickle_names_one_thing_of_ours(release):
    model = quantize(tiny_model())
    things = [torch.load(pickle_of(release), weights_only=False), model, summary(model), plan(model.config)]
    listing = io.StringIO()
    pickletools.dis(pickle.dumps(things, protocol=2), listing)
    named = {line.split("'")[1] for line in listing.getvalue().splitlines() if "GLOBAL" in line}
    assert {name for name in named if name.startswith("hf_lowbit")} == {"hf_lowbit.pickles find"}
