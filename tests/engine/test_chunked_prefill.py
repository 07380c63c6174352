"""A long prompt's masks grow with its length, and not with the square of that."""

import copy

import pytest
import torch
from decoding import packed, stock
from tiny import VOCAB, relative_error
from transformers import DynamicCache

from hf_lowbit import compat
from hf_lowbit.engine.fused import chunked_prefill
from hf_lowbit.engine.fused.generation import Generation

TOKENS = torch.randint(3, VOCAB, (2, 43), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(43) >= torch.tensor([[0], [11]])).long()


@pytest.fixture
def mask_sizes(monkeypatch):
    sizes, visible = [0], Generation.visible

    def noted(generation, mask):
        sizes.append(mask[0].numel())
        return visible(generation, mask)

    monkeypatch.setattr(Generation, "visible", noted)
    return sizes


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunked_prefill, "CHUNK_TOKENS", 8)


def test_a_sliding_windows_masks_do_not_grow_with_the_prompt(mask_sizes):
    packed("mistral").generate(TOKENS[:1].repeat(1, 50), max_new_tokens=1)
    assert max(mask_sizes) == chunked_prefill.CHUNK_TOKENS * (chunked_prefill.CHUNK_TOKENS + 3)


@pytest.mark.parametrize("family", ["qwen2", "ministral", "gemma2", "gemma4_text", "gpt2", "lfm2"])
def test_a_padded_batch_and_its_second_turn(short_chunks, mask_sizes, family):
    model, results = packed(family), []
    for one in (model, stock(model)):
        options = {compat.CACHE_ARGUMENT: DynamicCache(config=model.config), "max_new_tokens": 2}
        answered = one.generate(TOKENS, attention_mask=PADDING, **options)
        tokens, mask = torch.cat([answered, TOKENS], 1), torch.cat([PADDING, torch.ones(2, 45, dtype=torch.long)], 1)
        outputs = one.generate(tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
        results.append(torch.stack(outputs.logits))
    assert relative_error(*results) < 1e-4
    assert 0 < max(mask_sizes) <= 8 * 88 or family == "lfm2"  # whose convolution needs the prompt whole


@torch.no_grad()
@pytest.mark.parametrize("watcher", ["nobody", "hook", "hidden states"])
def test_every_token_gets_its_logits_and_a_watcher_sees_them_at_once(short_chunks, mask_sizes, watcher):
    model, seen = copy.deepcopy(packed("ministral")), []
    embedded, expected = model.model.embed_tokens(TOKENS), stock(model)(TOKENS).logits
    if watcher == "hook":
        model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output))
    options = {compat.CACHE_ARGUMENT: DynamicCache(), "output_hidden_states": watcher == "hidden states"}
    outputs = model(inputs_embeds=embedded, **options)
    assert relative_error(outputs.logits, expected) < 1e-5
    assert {states.shape[1] for states in outputs.hidden_states or seen} == (set() if watcher == "nobody" else {43})
    assert (max(mask_sizes) == 43 * 43) == (watcher != "nobody")
