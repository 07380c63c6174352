"""All layers in one native call, on equal rows and on ragged ones."""

import copy
import sys

import pytest
import torch
from decoding import FAMILIES, in_steps, packed, stock
from tiny import TOKENS, VOCAB, logits, relative_error
from transformers import DynamicCache

from hf_lowbit import compat
from hf_lowbit.engine import step
from hf_lowbit.engine.ragged import RaggedCache, Segment, Unfused

TEXTS = torch.randint(3, VOCAB, (3, 700), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def native_calls(monkeypatch):
    """How many layers each call of the core has run."""
    counts, forward = [], step.forward

    def counted(layers, *args, **kwargs):
        if not (status := forward(layers, *args, **kwargs)):
            counts.append(memoryview(layers).nbytes // 16)
        return status

    monkeypatch.setattr(step, "forward", counted)
    return counts


def layer_by_layer(model):
    model = copy.deepcopy(model)
    model.get_decoder().get_submodule("h" if model.config.model_type == "gpt2" else "layers")[0].register_forward_hook(
        lambda *_: None
    )
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_is_one_native_call_with_the_result_of_one_for_each_layer(native_calls, family):
    model = packed(family, "bfloat16", int8=True)
    cache, layers = DynamicCache(config=model.config), model.config.num_hidden_layers
    prompt = in_steps(model, TOKENS[:, :4], [4], cache)
    native_calls.clear()
    rest = in_steps(model, TOKENS[:, 4:], [1, 3, 1], cache)
    assert native_calls == [layers] * 3
    assert torch.equal(torch.cat([prompt, rest], 1), in_steps(layer_by_layer(model)))


def python_calls(work):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


@torch.no_grad()
def ragged_step(model, ragged, parts):
    """Each part is a cache, its new tokens, how many it holds and whether they are a prompt's."""
    ragged.segments = [Segment(cache, len(tokens), is_prefill) for cache, tokens, _, is_prefill in parts]
    positions = torch.cat([torch.arange(len(tokens)) + past for _, tokens, past, _ in parts])
    tokens = torch.cat([tokens for _, tokens, *_ in parts])
    outputs = model(tokens[None], position_ids=positions[None], **{compat.CACHE_ARGUMENT: ragged})
    return outputs.logits[0].split([segment.tokens for segment in ragged.segments])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_layer_costs_one_python_call_for_a_token(family):
    def calls(layers):
        kinds = {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)} if family != "llama" else {}
        model = packed(family, int8=True, num_hidden_layers=layers, **kinds)
        generate = lambda count: model.generate(TOKENS[:1], max_new_tokens=count, do_sample=False)  # noqa: E731
        generate(2)
        plain = python_calls(lambda: generate(3)) - python_calls(lambda: generate(2))
        ragged, caches = RaggedCache(config=model.config), [DynamicCache(config=model.config) for _ in range(3)]
        advance = lambda past: ragged_step(model, ragged, [(one, TOKENS[0, :1], past, False) for one in caches])  # noqa: E731
        advance(0), advance(1)
        return torch.tensor([plain, python_calls(lambda: advance(2))])

    assert ((calls(8) - calls(4)) / 4).tolist() == [1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_ragged_row_does_not_depend_on_its_neighbours_or_on_how_its_prompt_is_cut(family):
    model = packed(family, int8=True)
    alone = in_steps(model, TEXTS[:1, :153], [150, 1, 2])[0]
    ragged, (own, other, third) = RaggedCache(config=model.config), (DynamicCache(config=model.config) for _ in TEXTS)
    steps = [
        [(own, TEXTS[0, :70], 0, True), (other, TEXTS[1, :130], 0, True)],
        [(other, TEXTS[1, 130:131], 130, False), (own, TEXTS[0, 70:71], 70, True), (third, TEXTS[2, :5], 0, False)],
        [(third, TEXTS[2, 5:9], 5, False), (own, TEXTS[0, 71:150], 71, True)],
        [(own, TEXTS[0, 150:153], 150, False), (other, TEXTS[1, 131:160], 131, True)],
    ]
    results = [ragged_step(model, ragged, parts)[[part[0] for part in parts].index(own)] for parts in steps]
    assert torch.equal(torch.cat(results), alone)


@pytest.mark.parametrize("kv_bits", [8, None])
def test_keys_in_several_splits_give_the_same_on_any_number_of_threads(kv_bits):
    model, threads, results = packed(intermediate_size=2048, kv_bits=kv_bits), torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(in_steps(model, TEXTS[:1], [505, 15, 177, 1, 2]))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    assert relative_error(results[0], logits(stock(model), TEXTS[:1])) < (0.02 if kv_bits else 1e-5)


def looping(model, between):
    """Gives the model a loop of the user's own, which calls `between` on each layer's outputs."""
    body = model.model

    def forward(input_ids, **kwargs):
        cache, states = kwargs[compat.CACHE_ARGUMENT], body.embed_tokens(input_ids)
        angles = body.rotary_emb(states, torch.arange(states.shape[1])[None])
        for layer in body.layers:
            states = between(layer(states, position_embeddings=angles, **{compat.CACHE_ARGUMENT: cache}))
        return states

    body.forward = forward
    with torch.no_grad():
        return body(TOKENS, **{compat.CACHE_ARGUMENT: DynamicCache()})


@pytest.mark.parametrize("use", ["change", "change in place", "keep"])
def test_a_loop_that_uses_a_layers_outputs_gets_them(fused_steps, use):
    model, results = packed(num_hidden_layers=4), []
    for one in (stock(model), model):
        kept = []
        ways = {
            "change": lambda x: x * 2,
            "change in place": lambda x: x.mul_(2),
            "keep": lambda x: kept.append(x) or x,
        }  # noqa: B023
        results.append(torch.cat([looping(one, ways[use]), *kept]))
        assert all(type(states) is torch.Tensor for states in kept)
    assert relative_error(*results) < 1e-5 and len(fused_steps) == 4


@torch.no_grad()
def test_hidden_states_are_each_layers_own_and_leave_later_tokens_one_call(native_calls):
    model, cache = packed(num_hidden_layers=3), DynamicCache()
    actual = model(TOKENS, output_hidden_states=True, **{compat.CACHE_ARGUMENT: cache}).hidden_states
    assert (
        relative_error(torch.cat(actual), torch.cat(stock(model)(TOKENS, output_hidden_states=True).hidden_states))
        < 1e-5
    )
    native_calls.clear()
    in_steps(model, TOKENS[:, :1], [1], cache)
    assert native_calls == [3]


@pytest.mark.parametrize("obstacle", ["hook", "patch", "not fused"])
def test_a_ragged_batch_that_the_core_cannot_run_changes_no_cache(monkeypatch, obstacle):
    model, cache = packed(), DynamicCache()
    in_steps(model, TOKENS[:1], [9], cache)
    if obstacle == "patch":
        monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda mlp, x: x)
    model = {"hook": layer_by_layer, "not fused": stock}.get(obstacle, lambda one: one)(model)
    with pytest.raises(Unfused):
        ragged_step(model, RaggedCache(config=model.config), [(cache, TOKENS[0, :2], 9, False)])
    assert [layer.get_seq_length() for layer in cache.layers] == [9, 9]
