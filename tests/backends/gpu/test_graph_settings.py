"""Which models the commands replay from CUDA graphs. On a CPU the static cache is used, and nothing is compiled."""

import pytest
from tiny import TOKENS, tiny_model

from hf_lowbit import quantize, speculate
from hf_lowbit.bench.generation import timed_generate, with_graphs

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
