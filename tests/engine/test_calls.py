"""Ordinary calls stay on the fast path: every layer call is fused, and the cache is allocated once."""

import pytest
import torch
from decoding import in_steps, packed, stock
from tiny import TOKENS, logits, relative_error
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from hf_lowbit import compat, speculate
from hf_lowbit.engine.fused import kv_cache as stores

PADDING = torch.tensor([[0, 0, 0] + [1] * 24, [1] * 27])
PROMPTS = TOKENS.repeat(1, 3)


@pytest.fixture
def allocations(monkeypatch):
    moves, move = [], stores.Store.move
    monkeypatch.setattr(stores.Store, "move", lambda store, *added: moves.append(store.kind) or move(store, *added))

    def count(batch):
        return sum(kind[0] == batch and kind[4] == torch.float16 for kind in moves)  # a proof's are in float32

    return count


@pytest.mark.parametrize("family", ["qwen2", "ministral"])
@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({}, 2),
        ({"num_beams": 3}, 6),
        ({"attention_mask": PADDING}, 2),
        ({"prompt_lookup_num_tokens": 3, "inputs": PROMPTS[:1]}, 1),
        ({"output_hidden_states": True}, 2),
        ({"tokenizer": object()}, 2),
    ],
    ids=["greedy", "beams", "padded", "lookup", "hidden states", "tokenizer"],
)
def test_generation(fused_steps, pauses, allocations, family, options, batch):
    model, passes, options = packed(family, kv_bits=16), [], {"inputs": PROMPTS, "max_new_tokens": 12} | options
    expected = stock(model).generate(**options)
    model.register_forward_hook(lambda *_: passes.append(1))
    assert torch.equal(model.generate(**options), expected)
    assert (len(fused_steps), allocations(batch), pauses) == (2 * len(passes), 2, [])


def test_a_second_turn(fused_steps, pauses, allocations):
    model, results = packed(kv_bits=16), []
    for one in (model, stock(model)):
        options = {compat.CACHE_ARGUMENT: DynamicCache(), "max_new_tokens": 3}
        answered = one.generate(PROMPTS, attention_mask=PADDING, **options)
        mask = torch.cat([PADDING, torch.ones(2, 3, dtype=torch.long), PADDING], 1)  # with a gap
        results.append(one.generate(torch.cat([answered, PROMPTS], 1), attention_mask=mask, **options))
    assert torch.equal(*results)
    assert (fused_steps[::2], allocations(2), pauses) == ([27, 1, 1, 28, 1, 1], 2, [])


@pytest.mark.parametrize(("family", "left"), [("qwen2", 0), ("ministral", 8), ("lfm2", 0)])
def test_a_static_cache(fused_steps, pauses, family, left):
    model, options = packed(family), {"max_new_tokens": 8, "cache_implementation": "static", "attention_mask": PADDING}
    assert torch.equal(model.generate(PROMPTS, **options), stock(model).generate(PROMPTS, **options))
    assert (len(fused_steps), pauses.count("attend")) == (16, left)


def test_calls_after_one_that_asked_for_what_is_inside_the_layers(fused_steps):
    model = packed("mixtral", attn_implementation="eager")
    options = {"output_attentions": True, "output_router_logits": True, compat.CACHE_ARGUMENT: DynamicCache()}
    with torch.no_grad():
        outputs = model(TOKENS, **options)
    assert (len(outputs.attentions), len(outputs.router_logits), fused_steps) == (2, 2, [])
    assert relative_error(in_steps(model), outputs.logits) < 1e-5
    assert len(fused_steps) == 8
    model.config.output_attentions = True
    with torch.no_grad():
        assert len(model(TOKENS, **{compat.CACHE_ARGUMENT: DynamicCache()}).attentions) == 2


@pytest.mark.parametrize(("fields", "paused"), [({"r": 5}, False), ({"r": 16}, False), ({"use_dora": True}, True)])
def test_unmerged_adapters(instruction_set, fused_steps, pauses, fields, paused):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1, **fields)
    plain = logits(model := packed())
    model = peft.get_peft_model(model, config).eval()
    adapted = logits(model)
    assert relative_error(in_steps(model), adapted) < 1e-5 < relative_error(plain, adapted) / 100
    with model.disable_adapter():
        assert relative_error(in_steps(model), plain) < 1e-5
    assert relative_error(in_steps(model), adapted) < 1e-5
    model.base_model.model.model.layers[1].mlp.up_proj.scale_layer(3)
    assert relative_error(in_steps(model), logits(model)) < 1e-5 < relative_error(logits(model), adapted) / 100
    assert (len(fused_steps), bool(pauses)) == (32, paused)


@pytest.mark.skipif(compat.CACHE_ARGUMENT != "cache", reason="this Transformers pages inside its attention function")
@pytest.mark.parametrize(("family", "sliding_layers"), [("qwen2", 0), ("gpt2", 0), ("ministral", 1)])
@pytest.mark.parametrize("batch_tokens", [16, 256], ids=["prompts in pieces", "whole prompts"])
def test_continuous_batching(fused_steps, pauses, family, sliding_layers, batch_tokens):
    # Together they are more than a slab of rows, and each text goes on from one block to another.
    model, prompts = packed(family), [row[start:].tolist() for row in TOKENS.repeat(1, 5) for start in (0, 14)]
    expected = [stock(model).generate(torch.tensor([one]), max_new_tokens=6)[0, -6:].tolist() for one in prompts]
    limits = ContinuousBatchingConfig(page_size=16, num_blocks=64, max_batch_tokens=batch_tokens)
    config = GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    results = model.generate_batch(prompts, config, continuous_batching_config=limits, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert sum(fused_steps) >= 2 * (45 + 31 + 2 * 5)
    # A first pass, on a cache of another class, finds the shapes of the keys.
    assert len(pauses) == 2 + sliding_layers * (len(fused_steps) // 2 - 1)


def test_continuous_batching_is_sized_for_its_requests_unless_it_is_given_sizes(monkeypatch):
    model, sizes, prompts = packed("ministral"), [], [row.tolist() for row in PROMPTS]
    start = type(model).init_continuous_batching

    def noted(model, generation_config=None, continuous_batching_config=None, workload_hints=None):
        sizes.append((continuous_batching_config.num_blocks, continuous_batching_config.max_batch_tokens))
        return start(model, generation_config, continuous_batching_config, workload_hints)

    monkeypatch.setattr(type(model), "init_continuous_batching", noted)
    expected = stock(model).generate(PROMPTS, max_new_tokens=6)[:, -6:].tolist()
    for limits in (None, ContinuousBatchingConfig(num_blocks=23, max_batch_tokens=64)):
        config = GenerationConfig(max_new_tokens=6, eos_token_id=-1)
        results = model.generate_batch(prompts, config, continuous_batching_config=limits, progress_bar=False)
        assert [result.generated_tokens for result in results.values()] == expected
    assert sizes[0][0] <= 10 and sizes[0][1] == 256 and sizes[1] == (23, 64)


@pytest.mark.parametrize(("setting", "value"), [("use_cache", False), ("cache_implementation", "static")])
def test_speculate_drafts_whatever_cache_the_checkpoint_names(fused_steps, caplog, setting, value):
    model, assistant, options = packed(), packed(), {"max_new_tokens": 12, "custom_generate": speculate}
    expected = stock(model).generate(PROMPTS[:1], max_new_tokens=12)
    for one in (model, assistant):
        one.config.use_cache = False
        one.generation_config.update(**{setting: value}, return_dict_in_generate=True)
    with caplog.at_level("INFO", "hf_lowbit"):
        assert torch.equal(model.generate(PROMPTS[:1], **options).sequences, expected)
        assert fused_steps[0] == 27 and max(fused_steps[2:]) <= 12
        assert torch.equal(model.generate(PROMPTS[:1], assistant_model=assistant, **options).sequences, expected)
    assert "does not draft" not in caplog.text
    assert getattr(model.generation_config, setting) == value
