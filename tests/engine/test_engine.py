"""The engine gives each request what plain `generate` gives it alone."""

import functools
import sys
import types

import pytest
import torch
from decoding import FAMILIES, SHAPE, TOKEN_IDS, packed, stock
from tiny import VOCAB, logits
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
)

from hf_lowbit import quantize
from hf_lowbit.engine import scheduler
from hf_lowbit.engine.engine import Engine
from hf_lowbit.engine.prefix_cache import cache_bytes
from hf_lowbit.engine.request import Request
from hf_lowbit.engine.sampler import Penalties, Sampler
from hf_lowbit.engine.speculative.costs import PassCosts
from hf_lowbit.text.detokenizer import Detokenizer

TEXTS = torch.randint(3, VOCAB - 1, (4, 3000), generator=torch.Generator().manual_seed(0)).tolist()
shared_model = functools.cache(lambda family="llama": packed(family, int8=True, max_position_embeddings=4096))


@pytest.fixture(autouse=True)
def always_drafting(monkeypatch):
    monkeypatch.setattr(PassCosts, "best_length", lambda self, chances, cost=0: min(len(chances), 3))


class Recorder:
    """A processor that keeps what it is shown."""

    def __init__(self):
        self.logits, self.tokens = [], []

    def __call__(self, logits):
        assert len(self.logits) == len(self.tokens)
        self.logits.append(logits.clone())
        return logits

    def accept(self, token):
        self.tokens.append(token)


def answers(engine, requests, steps_apart=0):
    """Each request's updates."""
    updates, coming, steps = {request: [] for request in requests}, list(requests), 0
    while coming or not engine.is_idle:
        while coming and steps >= steps_apart * (len(requests) - len(coming)):
            engine.add(coming.pop(0))
        for update in engine.step():
            updates[update.request].append(update)
        steps += 1
    return list(updates.values())


def tokens_of(updates):
    if updates[-1].error:
        raise updates[-1].error
    return [token for update in updates for token in update.tokens]


def plain(model, prompt, count, **inputs):
    options = dict(max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True)
    ids = torch.tensor([prompt])
    result = model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **options, **inputs)
    return result.sequences[0, -count:].tolist(), torch.cat(result.logits)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "gpt2", "lfm2", "qwen3_5_text"])
def test_logits_depend_on_neither_neighbours_nor_drafts_nor_the_prefix_cache(monkeypatch, family):
    monkeypatch.setattr(scheduler, "TOKENS_BESIDE_DECODING", 32)
    model, system = shared_model(family), TEXTS[0][:70]
    first = system + TEXTS[1][:40]
    turn = first + plain(model, first, 6)[0] + TEXTS[2][:20]
    prompts = [TEXTS[3][:4] * 3, first, first, turn, system + TEXTS[2][:50], system + TEXTS[3][:50]]
    requests, engine = [Request(prompt, 12, processors=[Recorder()]) for prompt in prompts], Engine(model)
    results = answers(engine, requests, steps_apart=4)
    # Given a number, Gemma 4's last layers would read the last token alone, which takes the other attention kernel.
    options = {"logits_to_keep": torch.tensor([-1])} if family == "gemma4_text" else {}
    for request, updates in zip(requests, results, strict=True):
        tokens, expected = plain(model, request.prompt, 12, **options)
        assert tokens_of(updates) == request.processors[0].tokens == tokens
        assert torch.equal(torch.stack(request.processors[0].logits), expected)
    cached = [0, 0, 92, 110, 70, 70] if family in ("llama", "gpt2") else [0, 0, 92, 92, 0, 70]
    assert [updates[0].cached_tokens for updates in results] == cached and engine.runner.ragged is not None


@pytest.mark.parametrize("family", FAMILIES)
def test_every_fused_family_takes_the_ragged_batch(family):
    model, requests = shared_model(family), [Request(TEXTS[0][:size], 3) for size in (3, 20)]
    results = answers(engine := Engine(model), requests)
    assert [*map(tokens_of, results)] == [plain(model, request.prompt, 3)[0] for request in requests]
    assert engine.runner.ragged is not None


def test_several_rows_draft_in_one_pass_and_a_seed_gives_the_same_answer():
    def sampled(engine, seeds):
        bias = {5: 30.0, 6: 28.0}
        requests = [Request([5, 5, 6] * 3, 30, Sampler(1, seed, logit_bias=bias, top_p=0.99)) for seed in seeds]
        return answers(engine, requests)

    together = sampled(Engine(shared_model()), [1, 2, 3])
    alone = [sampled(Engine(shared_model(), drafts=False), [seed])[0] for seed in (1, 2, 3)]
    assert [*map(tokens_of, together)] == [*map(tokens_of, alone)] and tokens_of(alone[0]) != tokens_of(alone[1])
    assert max(map(len, together)) < 20 and [*map(len, alone)] == [30] * 3


def test_penalties_count_the_answers_tokens_as_openai_does():
    sampler, scores = Sampler(0, penalties=Penalties(1, 0.5), logit_bias={2: 2.2}), torch.tensor([3.0, 1.0, -1.0])
    assert [sampler.pick(scores) for _ in range(6)] == [0, 0, 2, 1, 0, 2]


@pytest.mark.parametrize("kind", ["float", "hooked", "hooked window"])
def test_layers_that_take_no_ragged_batch(kind):
    model = packed("mistral" if "window" in kind else "llama")
    model, batches = stock(model) if kind == "float" else model, []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    requests = [Request(TEXTS[0][:size], count) for size, count in [(40, 12), (5, 4), (70, 5), (9, 2)]]
    results = answers(Engine(model, max_rows=3), requests, steps_apart=1)
    assert max(batches) == (1 if "window" in kind else 3)
    assert [*map(tokens_of, results)] == [plain(model, one.prompt, one.max_new_tokens)[0] for one in requests]


def with_images(kind):
    """A model, a prompt and two images for it. Gemma 3's image tokens see each other, and Qwen's share positions."""
    image, shape = VOCAB - 1, SHAPE | TOKEN_IDS | dict(num_hidden_layers=2, initializer_range=0.1)
    prompt = [5, 6] + [image] * 4 + TEXTS[0][:50]
    marks, small = (torch.tensor([prompt]) == image).long(), dict(hidden_size=64, intermediate_size=64, patch_size=4)
    if kind == "gemma3":
        vision = small | dict(num_hidden_layers=1, num_attention_heads=2, image_size=8)
        fields = dict(text_config=shape | FAMILIES["gemma3_text"], mm_tokens_per_image=4, image_token_index=image)
        inputs = [{"pixel_values": one, "token_type_ids": marks} for one in torch.randn(2, 1, 3, 8, 8)]
    else:
        vision = small | dict(depth=1, num_heads=2, out_hidden_size=64, num_position_embeddings=16)
        fields = dict(text_config=shape | FAMILIES["qwen3_5_text"], image_token_id=image)
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": marks}
        inputs = [{"pixel_values": one, **grid} for one in torch.randn(2, 16, 96)]
    config = AutoConfig.for_model(kind, vision_config=vision, **fields)
    return quantize(AutoModelForImageTextToText.from_config(config).eval()), prompt, inputs


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_prompt_with_an_image_joins_the_batch_and_shares_no_prefix(kind):
    model, prompt, inputs = with_images(kind)
    requests, engine = [Request(prompt, 6, processors=[Recorder()], inputs=one) for one in inputs], Engine(model)
    engine.add(Request(TEXTS[1][:9], 50)), engine.add(requests[0]), engine.add(requests[1]), engine.step()
    assert [row.call for row in engine.running] == [None] * 3
    assert engine.running[1].position_offset == (-2 if kind == "qwen3_5" else 0)
    for _ in range(5):
        engine.step()
    for request in requests:
        assert torch.equal(torch.stack(request.processors[0].logits), plain(model, prompt, 6, **request.inputs)[1])
    assert engine.runner.ragged is not None


@pytest.mark.parametrize("kind", ["encoder", "dynamic rope"])
def test_models_that_need_generates_own_inputs(kind):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    small = dict(vocab_size=VOCAB, d_model=32, d_ff=32, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    is_t5 = kind == "encoder"
    model = T5ForConditionalGeneration(T5Config(**small)).eval() if is_t5 else packed(rope_parameters=rope)
    requests = [Request(TEXTS[0][:size], 5, processors=[Recorder()]) for size in (30, 7)]
    for request, updates in zip(requests, answers(Engine(model), requests), strict=True):
        tokens, expected = plain(model, request.prompt, 5)
        assert tokens_of(updates) == tokens and torch.equal(torch.stack(request.processors[0].logits), expected)


def test_logprobs_are_the_models_own_for_the_prompt_and_the_answer():
    model, prompt = packed(), TEXTS[0][:300]
    engine, biased = Engine(model), Sampler(0, logit_bias={7: 100})
    answers(engine, [Request(prompt, 1)])
    requests = [Request(prompt, 3, biased, logprobs=2, prompt_logprobs=2), Request(prompt[:5], 0, prompt_logprobs=0)]
    updates, (scored,) = answers(engine, requests)
    found = updates[0].prompt_logprobs + [one for update in updates for one in update.logprobs]
    text = prompt + [7] * 3
    expected = logits(model, torch.tensor([text]))[0, :-1].log_softmax(-1)
    assert [one.token for one in found] == text[1:]
    assert [one.logprob for one in found] == pytest.approx(expected[range(302), text[1:]].tolist(), abs=1e-4)
    assert [[token for token, _ in one.top] for one in found] == expected.topk(2).indices.tolist()
    assert (scored.tokens, len(scored.prompt_logprobs), scored.finish_reason) == ([], 4, "length")


def test_each_request_ends_for_its_own_reason():
    model, prompt = packed("gpt2", n_positions=20), TEXTS[0][:9]
    expected, engine, left = plain(model, prompt, 11)[0], Engine(model), Request(prompt, 9)
    failing = Recorder()
    failing.accept = lambda token: 1 / 0
    engine.add(left), engine.step(), engine.cancel(left)
    requests = [
        Request(prompt, 5, processors=[failing]),
        Request(prompt, 5, Sampler(logit_bias={VOCAB: 1})),
        Request(prompt, 5, inputs={"no_such_input": 1}),
        Request(prompt, 5, end_tokens={expected[0]}),
        Request(prompt, 99),
    ]
    results = answers(engine, requests)
    assert [updates[-1].finish_reason for updates in results] == ["error"] * 3 + ["stop", "length"]
    assert [type(updates[-1].error) for updates in results[:3]] == [ZeroDivisionError, ValueError, ValueError]
    assert [*map(tokens_of, results[3:])] == [expected[:1], expected]
    for bad, message in [([], "empty"), ([VOCAB], "outside"), ([-1], "outside"), ([5] * 21, "takes 20")]:
        with pytest.raises(ValueError, match=message):
            engine.add(Request(bad, 1))


def test_a_long_prompt_is_read_in_small_pieces_only_beside_a_stream():
    model, sizes = shared_model(), []
    engine = Engine(model, cache_bytes=0, drafts=False)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel())):
        answers(engine, [Request(TEXTS[0], 1)])
        assert sizes == [1024, 1024, 952]
        sizes.clear()
        stream, *_, short = answers(engine, [Request([5], 20), Request(TEXTS[0], 1), Request(TEXTS[1][:30], 1)], 1)
    assert max(sizes) < 0.075 * 3000 and len(stream) == len(sizes) == 20 and tokens_of(short)


def test_the_prefix_cache_keeps_to_its_budget_and_drops_what_was_used_longest_ago():
    def cached(*indices):
        return [answers(engine, [Request(TEXTS[index][:100], 1)])[0][0].cached_tokens for index in indices]

    engine = Engine(shared_model())
    cached(0)
    one = cache_bytes(engine.prefixes.find(TEXTS[0][:100], 1)[0])
    assert engine.prefixes.bytes == one > 100 * 2 * 2 * 2 * 32
    engine = Engine(shared_model(), cache_bytes=int(2.5 * one))
    assert cached(0, 1, 0, 2, 0, 1) == [0, 0, 82, 0, 82, 0] and engine.prefixes.bytes == 2 * one
    engine = Engine(shared_model(), cache_bytes=one // 2)
    assert cached(0, 0) == [0, 0] and not engine.prefixes.bytes


@pytest.mark.parametrize(("prompt", "answer"), [("a", " a a"), ("語語語語", "語語 a")])
def test_the_text_is_what_follows_the_prompt_up_to_a_stop_string(prompt, answer):
    words = ["<unk>", "▁", "a", "!", *(f"<0x{byte:02X}>" for byte in "語".encode())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    start, script = (backend.encode(text.replace(" ", "▁")).ids for text in (prompt, f"{answer}!!a"))
    text = Detokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), ["!!"], start)
    reciter = types.SimpleNamespace(pick=lambda logits: script.pop(0))
    (updates,) = answers(Engine(shared_model()), [Request(start, 20, reciter, detokenizer=text)])
    assert "".join(update.text for update in updates) == answer and updates[-1].finish_reason == "stop"
    assert len(script) == 1


def test_the_choices_of_a_request_read_their_prompt_once_and_hold_up_nobody():
    requests = [Request(TEXTS[0][:100], 1) for _ in range(3)] + [Request(TEXTS[1][:100], 1)]
    engine = Engine(shared_model())
    for request in requests:
        engine.add(request)
    steps = [[(requests.index(one.request), one.cached_tokens) for one in engine.step()] for _ in range(2)]
    assert steps == [[(0, 0), (3, 0)], [(1, 82), (2, 82)]]


def test_a_step_costs_one_python_call_a_layer_for_any_number_of_rows():
    def calls(layers):
        engine, events = Engine(packed("llama", int8=True, num_hidden_layers=layers), drafts=False), []
        for size in (3, 20, 41):
            engine.add(Request(TEXTS[0][:size], 9))
        engine.step(), engine.step()
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            assert len(engine.step()) == 3
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(6) - calls(2) == 4
