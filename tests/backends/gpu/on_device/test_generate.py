"""`generate` at Llama-3-8B's shape beside bfloat16. A speed is a figure in the report, and never a failure."""

import pytest
import torch
from gpu_host import DEVICE, HAS_GPU, MARKS, llama, run_on, sized
from tiny import logits, relative_error

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.backends.selection import named
from hf_lowbit_cli.generation.timing import timed_generate, with_graphs

pytestmark = MARKS

TOKENS = torch.randint(3, 64, (1, sized(16, 2)), generator=torch.Generator().manual_seed(0))
SETTINGS = dict(max_new_tokens=sized(64, 2), eos_token_id=[], pad_token_id=0, do_sample=False)
DRIFT = 0.2
"""Rounding adds up over 32 random blocks. Unrelated logits would differ by 1.4."""


@pytest.fixture(scope="module")
def packed():
    return quantize(llama(32, torch.bfloat16), LowBitConfig(bits=4, backend="triton", compute_dtype="bfloat16"))


@pytest.fixture(scope="module")
def plain():
    return llama(32, torch.bfloat16)


def graphed(model):
    length = TOKENS.shape[1] + SETTINGS["max_new_tokens"]
    return with_graphs(model, SETTINGS, length) if HAS_GPU else SETTINGS | {"cache_implementation": "static"}


def rate(model, settings):
    """The best of a few runs, of which the first compiles."""
    return max(timed_generate(model, TOKENS, **settings)[1].decode_rate for _ in range(sized(3, 1)))


def assert_a_step_gives_the_references_logits(model, settings):
    outputs = model.generate(TOKENS.to(DEVICE), **settings, output_logits=True, return_dict_in_generate=True)
    try:
        expected = logits(run_on(model, "reference"), outputs.sequences[:, :-1])[:, -1]
    finally:
        run_on(model, "triton")
    assert relative_error(outputs.logits[-1], expected) < DRIFT


def test_eager(packed, plain, record_property):
    ours, theirs = rate(packed, SETTINGS), rate(plain, SETTINGS)
    record_property("Eager, tokens a second", f"{ours:.1f}, {ours / theirs:.2f}x bfloat16's {theirs:.1f} (goal 1)")
    assert_a_step_gives_the_references_logits(packed, SETTINGS)


def test_graphed(packed, record_property, monkeypatch):
    record_property("With graphs, tokens a second", f"{rate(packed, graphed(packed)):.1f}")
    calls, matmul = [], named("triton").matmul
    monkeypatch.setattr(named("triton"), "matmul", lambda *arguments: calls.append(None) or matmul(*arguments))
    assert_a_step_gives_the_references_logits(packed, graphed(packed))
    # Python sees the prompt's pass, and at most the warming and recording of a new graph.
    assert 0 < len(calls) <= 4 * (7 * packed.config.num_hidden_layers + 1)


def test_graphed_beside_bfloat16(packed, plain, record_property):
    ours, theirs = rate(packed, graphed(packed)), rate(plain, graphed(plain))
    record_property("With graphs, over bfloat16 with graphs", f"{ours / theirs:.2f}x its {theirs:.1f} (goal 2.2)")
    assert graphed(plain)["cache_implementation"] == "static"
