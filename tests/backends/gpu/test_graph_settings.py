"""Which models the commands replay from CUDA graphs. On a CPU the static cache is used, and nothing is compiled."""

import io

import pytest
from published import float_checkpoint, succeeds
from tiny import TOKENS, tiny_model
from transformers import StaticCache

from hf_lowbit import LowBitConfig, quantize, speculate
from hf_lowbit_cli.generation.timing import timed_generate, with_graphs

SETTINGS = {"max_new_tokens": 4, "do_sample": False, "custom_generate": speculate}


def test_graphs_take_the_place_of_drafting_and_give_the_same_tokens(pretend):
    model = quantize(tiny_model())
    pretend((9, 0))
    settings = with_graphs(model, SETTINGS, 300)
    assert settings == {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static", "max_cache_len": 512}
    pretend(None)
    assert timed_generate(model, TOKENS[:1], **settings)[0] == timed_generate(model, TOKENS[:1], **SETTINGS)[0]


@pytest.mark.parametrize(("capability", "installed"), [(None, ["triton"]), ((6, 1), ["triton"]), ((9, 0), [])])
def test_no_graphs_where_nothing_compiles(capability, installed, pretend):
    pretend(capability, installed=installed)
    assert with_graphs(tiny_model(), SETTINGS, 300) == SETTINGS


def test_no_graphs_for_a_model_that_is_partly_elsewhere(pretend):
    pretend((9, 0))
    (model := tiny_model()).lm_head.to("meta")
    assert with_graphs(model, SETTINGS, 300) == SETTINGS


def test_no_graphs_over_the_reference_back_end_which_waits_for_the_host(pretend):
    model = quantize(tiny_model("mixtral"), LowBitConfig(backend="reference"))
    pretend((9, 0))
    assert with_graphs(model, SETTINGS, 300) == SETTINGS


@pytest.mark.parametrize("command", [["generate", "w5 w6"], ["chat"]])
def test_the_commands_use_a_static_cache_unless_told_not_to(command, interpreter, pretend, tmp_path, monkeypatch):
    float_checkpoint(tmp_path / "model")
    pretend((9, 0))
    updates, update, seen = [], StaticCache.update, []
    monkeypatch.setattr(StaticCache, "update", lambda *a, **k: updates.append(None) or update(*a, **k))
    flags = ["--skip", "model.layers.*", "--skip", "lm_head", "--compute-dtype", "float32", "--max-new-tokens", 3]
    for extra in (["--no-graphs"], []):
        monkeypatch.setattr("sys.stdin", io.StringIO("w5 w6\nw7\n"))
        seen.append((succeeds(command[0], tmp_path / "model", *command[1:], *flags, *extra), bool(updates)))
    assert seen == [(seen[0][0], False), (seen[0][0], True)]
