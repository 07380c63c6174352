import collections
import functools

import pytest
import scipy.stats
import torch
from architectures import build
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from scripted import tool_checkpoint
from tiny import TOKENS, VOCAB, tiny_model
from transformers import (
    AutoTokenizer,
    DynamicCache,
    LogitsProcessorList,
    MinPLogitsWarper,
    MllamaConfig,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.streamers import BaseStreamer

from hf_lowbit import LowBitConfig, compat, quantize, speculate
from hf_lowbit.engine import sampler
from hf_lowbit.engine.sharing import cannot_draft
from hf_lowbit.engine.speculative.costs import LONGEST_DRAFT, PassCosts
from hf_lowbit.engine.speculative.drafters import PromptLookupDrafter

PROMPT = torch.cat([TOKENS[:1], TOKENS[:1, :4]], dim=1)
GREEDY = dict(max_new_tokens=40, do_sample=False, eos_token_id=None, pad_token_id=0)


def packed(*arguments, **fields):
    """Only heads of a multiple of 16 are fused."""
    return quantize(tiny_model(*arguments, **{"head_dim": 32} | fields), LowBitConfig(int8_activations=False))


@pytest.fixture
def always_drafting(monkeypatch):
    """So that right and wrong drafts are both checked, whatever this machine's timings."""
    monkeypatch.setattr(PassCosts, "best_length", lambda self, chances, cost=0: min(len(chances), 4))


def passes_of(model):
    """The number of tokens in each pass from now on."""
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    return lengths


class Collector(BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("gpt2", {}), ("mixtral", {}), *(("mistral", {"sliding_window": 6, "head_dim": size}) for size in (24, 32))],
)
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.05}, {"no_repeat_ngram_size": 5}], ids=str)
def test_greedy_tokens_are_the_plain_loops(always_drafting, model_type, fields, options):
    model = packed(model_type, **fields)
    expected, lengths = model.generate(PROMPT, **GREEDY, **options), passes_of(model)
    assert torch.equal(model.generate(PROMPT, **GREEDY, **options, custom_generate=speculate), expected)
    assert max(lengths[1:]) > 1 and (options or len(lengths) < GREEDY["max_new_tokens"])


def test_at_the_defaults_too(always_drafting):
    model = quantize(tiny_model("qwen3", initializer_range=0.06))
    assert torch.equal(model.generate(PROMPT, **GREEDY, custom_generate=speculate), model.generate(PROMPT, **GREEDY))


def test_streamers_processors_and_criteria_see_each_token_once(always_drafting):
    model = packed()

    def run(**options):
        streamer, calls = Collector(), []
        result = model.generate(
            PROMPT,
            **GREEDY | dict(output_scores=True, output_logits=True, return_dict_in_generate=True),
            streamer=streamer,
            logits_processor=[lambda ids, scores: calls.append(ids.tolist()) or scores],
            stopping_criteria=[lambda ids, scores: torch.tensor([ids.shape[1] == 44])],
            **options,
        )
        return result, (streamer.seen, calls, result[compat.CACHE_ARGUMENT].get_seq_length())

    (plain, plain_seen), (drafted, seen) = run(), run(custom_generate=speculate)
    assert seen == plain_seen and drafted.sequences.shape == (1, 44)
    torch.testing.assert_close((drafted.scores, drafted.logits), (plain.scores, plain.logits), atol=1e-4, rtol=0)


def test_an_end_token_a_padded_prompt_and_a_second_turn(always_drafting):
    model, mask = packed("mistral", sliding_window=6), (torch.arange(PROMPT.shape[1]) > 1).long()[None]
    end = int(model.generate(PROMPT, attention_mask=mask, **GREEDY)[0, -1])

    def converse(**options):
        settings = GREEDY | {compat.CACHE_ARGUMENT: DynamicCache(config=model.config)}
        first = model.generate(PROMPT, attention_mask=mask, **settings | {"eos_token_id": end}, **options)
        second = torch.cat([first, TOKENS[1:]], dim=1)
        longer = torch.nn.functional.pad(mask, (0, second.shape[1] - mask.shape[1]), value=1)
        return model.generate(second, attention_mask=longer, **settings)

    assert torch.equal(converse(custom_generate=speculate), converse())


def test_each_row_of_a_batch_drafts_and_stops_by_itself(always_drafting, tmp_path):
    model, tokenizer = packed(), AutoTokenizer.from_pretrained(tool_checkpoint(tmp_path))
    prompts = torch.cat([PROMPT, PROMPT.flip(1)])
    mask = (torch.arange(PROMPT.shape[1]) >= torch.tensor([[0], [4]])).long()
    settings = GREEDY | {"attention_mask": mask, "repetition_penalty": 1.01, "eos_token_id": 2}
    first, second = map(tokenizer.decode, model.generate(prompts, **settings)[:, PROMPT.shape[1] :])
    stop = next(letter for letter in second if letter.isascii() and letter not in first)
    settings |= {"stop_strings": stop, "tokenizer": tokenizer}
    expected, lengths = model.generate(prompts, **settings), passes_of(model)
    assert torch.equal(model.generate(prompts, **settings, custom_generate=speculate), expected)
    assert expected[1, -1] == 0 != expected[0, -1] and lengths[0] == mask.sum() and len(lengths) < 30


def test_an_assistant_drafts_what_the_text_cannot(always_drafting, monkeypatch):
    monkeypatch.setattr(PassCosts, "plain_seconds", 1.0)
    monkeypatch.setattr(PromptLookupDrafter, "draft", lambda *_: [])
    model, options = packed(initializer_range=0.1), GREEDY | {"custom_generate": speculate}
    expected, lengths = model.generate(PROMPT, **GREEDY), passes_of(model)
    assert torch.equal(model.generate(PROMPT, assistant_model=packed(initializer_range=0.1), **options), expected)
    assert len(lengths) == 1 + 8
    assert torch.equal(model.generate(PROMPT, assistant_model=tiny_model("gpt2"), **options), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": TOKENS, "attention_mask": torch.ones_like(TOKENS).index_fill(1, torch.tensor(3), 0)},
        {"inputs": TOKENS, "prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 9 + row]},
        {"inputs": PROMPT, "num_beams": 2},
        {"inputs": PROMPT, "use_cache": False},
        {"inputs": PROMPT, "cache_implementation": "static"},
        {"inputs_embeds": torch.ones(1, 3, 96)},
    ],
    ids=lambda options: list(options)[-1],
)
def test_other_calls_give_the_plain_result(always_drafting, options):
    model, settings = packed(), GREEDY | {"max_new_tokens": 12} | options
    assert torch.equal(model.generate(**settings, custom_generate=speculate), model.generate(**settings))


@pytest.mark.parametrize(
    "adapter",
    [
        LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            init_lora_weights=False,
            alora_invocation_tokens=PROMPT[0, -1:].tolist(),
        ),
    ],
    ids=["lora", "prompt", "activated lora"],
)
def test_through_peft(always_drafting, adapter):
    model, settings = get_peft_model(tiny_model(), adapter).eval(), GREEDY | {"input_ids": PROMPT}
    assert torch.equal(model.generate(**settings, custom_generate=speculate), model.generate(**settings))


def test_a_recurrent_model_goes_to_the_plain_loop_and_is_no_assistant(always_drafting):
    model, _ = build("lfm2", layer_types=["conv", "full_attention"], num_hidden_layers=2)
    prompt, settings = torch.tensor([[5, 6] * 4]), GREEDY | {"max_new_tokens": 8}
    expected, lengths = model.generate(prompt, **settings), passes_of(model)
    unused = {"assistant_model": model}
    assert torch.equal(model.generate(prompt, **settings, **unused, custom_generate=speculate), expected)
    assert lengths == [8] + [1] * 7
    with pytest.raises(ValueError, match="assistant_model: it has recurrent layers"):
        packed().generate(prompt, **settings, assistant_model=model, custom_generate=speculate)


def test_a_cache_that_holds_an_image_is_not_cropped():
    model = tiny_model()
    assert cannot_draft(model) is None
    model.config = MllamaConfig()
    assert "image" in cannot_draft(model)


@pytest.mark.parametrize("options", [{"penalty_alpha": 0.6, "top_k": 4}, {"dola_layers": "high"}], ids=str)
def test_other_ways_of_decoding_are_refused(options):
    with pytest.raises(ValueError, match=r"would ignore the settings for (contrastive|dola)"):
        tiny_model().generate(PROMPT, **GREEDY, **options, custom_generate=speculate)


def test_no_draft_goes_past_the_last_position(monkeypatch):
    monkeypatch.setattr(PromptLookupDrafter, "draft", lambda self, most, costs: [5] * most)
    model = packed("gpt2", n_positions=20)
    settings = GREEDY | {"stopping_criteria": [lambda ids, scores: torch.tensor([ids.shape[1] == 19])]}
    expected = model.generate(PROMPT, **settings)
    assert torch.equal(model.generate(PROMPT, **settings, custom_generate=speculate), expected)


def test_sampling_keeps_its_distribution(always_drafting):
    model = tiny_model(num_hidden_layers=1, initializer_range=0.1)
    prompt, banned = torch.tensor([[5, 5, 6, 6, 5]]), [token for token in range(VOCAB) if token not in (5, 6)]
    endings = torch.cartesian_prod(*[torch.tensor([5, 6])] * 3)
    with torch.no_grad():
        logits = model(torch.cat([prompt.expand(8, -1), endings], 1)).logits[:, -4:-1, 5:7]
    exact = logits.double().softmax(-1).gather(2, endings[..., None] - 5).prod(1)[:, 0]
    torch.manual_seed(0)
    options, lengths = dict(max_new_tokens=3, do_sample=True, top_k=0, suppress_tokens=banned), passes_of(model)
    counts = collections.Counter(
        tuple(model.generate(prompt, **options, custom_generate=speculate)[0, -3:].tolist()) for _ in range(300)
    )
    assert lengths.count(2) == 300
    assert scipy.stats.chisquare([counts[tuple(one)] for one in endings.tolist()], 300 * exact).pvalue > 0.01


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("spread", [0.1, 3.0, 30.0])
def test_the_cuts_are_transformers_own(top_p, spread):
    scores = torch.randn(1, 5000, generator=torch.Generator().manual_seed(1), dtype=torch.float64) * spread
    nucleus, floor = TopPLogitsWarper(top_p), MinPLogitsWarper(top_p / 3)
    for warpers in ([nucleus], [floor], [TopKLogitsWarper(7)], [TopKLogitsWarper(50), nucleus, floor]):
        tokens, kept = sampler.cut(scores[0], warpers)
        expected = LogitsProcessorList(warpers)(None, scores)[0]
        assert torch.equal(torch.full_like(expected, -torch.inf).index_copy(0, tokens, kept), expected)


def timed(row_cost):
    costs = PassCosts()
    for length in [*range(LONGEST_DRAFT + 1)] * 3:
        costs.note(length, 1 + row_cost * length)
    return costs


def test_drafts_are_as_long_as_pays():
    assert PassCosts().best_length([0.99] * 8) == 0
    assert [timed(0.1).best_length([chance] * 15) for chance in (0.05, 0.5, 0.99)] == [0, 2, 15]
    assert timed(1.0).best_length([0.95] * 15) == timed(0.1).best_length([0.5] * 15, drafting_cost=0.5) == 0


def test_a_text_that_stops_repeating_stops_the_drafts():
    drafter, costs = PromptLookupDrafter([*range(20), *range(10)]), timed(0.2)
    assert drafter.draft(3, costs) == [10, 11, 12]
    for other in range(100, 160):
        for token in (1, 2, other):
            drafter.append(token)
    drafter.append(1), drafter.append(2)
    assert drafter.draft(3, costs) == []


@pytest.mark.parametrize(
    ("edit", "next_token"), [([99], 11), ([], 12), ([97, 98, 99], 10)], ids=["replaced", "dropped", "added"]
)
def test_a_copy_is_taken_up_again_after_a_short_edit(edit, next_token):
    # The token after the edit was last seen elsewhere, where a plain lookup would go on.
    drafter = PromptLookupDrafter([*range(30), 50, next_token, 51, *range(10)])
    for token in edit:
        drafter.append(token)
    for token in (next_token, next_token + 1):
        drafter.append(token)
        assert drafter.draft(3, timed(0.1)) == [token + 1, token + 2, token + 3]


def test_a_copy_is_forgotten_after_a_long_edit():
    drafter = PromptLookupDrafter([*range(30), 50, 11, 51, *range(10)])
    for token in (*range(90, 99), 11):
        drafter.append(token)
    assert drafter.draft(1, timed(0.01)) == [51]


def test_a_model_that_is_not_packed_takes_its_streamer_from_a_partial(always_drafting):
    model, plain, drafted = tiny_model(), Collector(), Collector()
    expected = model.generate(PROMPT, **GREEDY, streamer=plain)
    with pytest.warns(UserWarning, match="did not pack"):
        assert torch.equal(model.generate(PROMPT, **GREEDY, custom_generate=speculate), expected)
    model.generate(PROMPT, **GREEDY, streamer=drafted, custom_generate=functools.partial(speculate, streamer=drafted))
    assert drafted.seen == plain.seen
