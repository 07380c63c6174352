"""Drafts from a checkpoint's multi-token prediction layers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import TOKENS, VOCAB, load
from transformers import AutoModelForCausalLM, Glm4MoeConfig
from transformers.generation.candidate_generator import MTPCandidateGenerator

from hf_lowbit import compat, speculate
from hf_lowbit.engine.engine import Engine
from hf_lowbit.engine.request import Request
from hf_lowbit.engine.speculative.costs import PassCosts
from hf_lowbit.engine.speculative.drafters import PromptLookupDrafter
from hf_lowbit.engine.speculative.mtp import MtpDrafter

GREEDY = dict(max_new_tokens=16, do_sample=False)
WIDTH = 64


def checkpoint(folder, monkeypatch, depth, has_weights=True):
    """As GLM-4.5's: the prediction layers follow the model's own. Few tokens can win, so some guesses are right."""
    torch.manual_seed(0)
    shape = dict(hidden_size=WIDTH, intermediate_size=64, moe_intermediate_size=32, head_dim=16, vocab_size=VOCAB)
    shape |= dict(num_attention_heads=4, num_key_value_heads=2, n_routed_experts=4, num_experts_per_tok=2)
    config = Glm4MoeConfig(**shape, num_hidden_layers=2 + depth, num_mtp_layers=depth, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[4:] = 0
    model.save_pretrained(folder)
    weights, later = load_file(folder / "model.safetensors"), [f"model.layers.{2 + k}." for k in range(depth)]
    for layer in later:
        weights |= {f"{layer}{norm}.weight": torch.rand(WIDTH) + 0.5 for norm in ("enorm", "hnorm", "shared_head.norm")}
        weights[f"{layer}eh_proj.weight"] = torch.randn(WIDTH, 2 * WIDTH) / 8
    kept = {name: one for name, one in weights.items() if has_weights or not name.startswith(tuple(later))}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config.num_hidden_layers = 2
    config.save_pretrained(folder)
    # Transformers knows them by their numbers in the released checkpoints.
    patterns = [layer.replace(".", r"\.") + ".*" for layer in later]
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", patterns)
    return folder


@pytest.fixture
def drafts(monkeypatch):
    """Each text that was drafted for, and the draft."""
    found, draft = {}, MtpDrafter.draft
    monkeypatch.setattr(PassCosts, "best_length", lambda self, chances, cost=0: len(chances))
    monkeypatch.setattr(PassCosts, "plain_seconds", 1.0)
    monkeypatch.setattr(PromptLookupDrafter, "draft", lambda *_: [])

    def noted(self, tokens, *rest):
        found[tuple(tokens)] = draft(self, tokens, *rest)
        return list(found[tuple(tokens)])

    monkeypatch.setattr(MtpDrafter, "draft", noted)
    return found


@pytest.mark.filterwarnings("ignore:hf_lowbit did not pack")
@pytest.mark.parametrize("depth", [1, 2])
def test_tokens_and_drafts_are_those_of_use_mtp(tmp_path, monkeypatch, drafts, depth):
    model = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, monkeypatch, depth))
    theirs, get_candidates = {}, MTPCandidateGenerator.get_candidates

    def noted(self, input_ids, *args, **kwargs):
        candidates = get_candidates(self, input_ids, *args, **kwargs)
        theirs[tuple(input_ids[0].tolist())] = candidates[0][0, input_ids.shape[1] :].tolist()
        return candidates

    monkeypatch.setattr(MTPCandidateGenerator, "get_candidates", noted)
    expected = model.generate(TOKENS[:1], **GREEDY, use_mtp=True)
    assert torch.equal(model.generate(TOKENS[:1], **GREEDY, custom_generate=speculate), expected)
    assert 4 < len(drafts) < 14 and all(draft == theirs[text][: len(draft)] for text, draft in drafts.items())
    assert max(map(len, drafts.values())) == depth


def test_a_packed_model_drafts_from_them_for_a_prompt_that_was_cached(tmp_path, monkeypatch, drafts):
    model, prompt = load(checkpoint(tmp_path, monkeypatch, 1), int8_activations=False), TOKENS[:1].repeat(1, 5)
    expected, engine = model.generate(prompt, **GREEDY)[0, -16:].tolist(), Engine(model)
    for cached in (0, 27):
        drafts.clear(), engine.add(Request(prompt[0].tolist(), 16))
        updates = [update for _ in range(16) for update in engine.step()]
        assert [token for update in updates for token in update.tokens] == expected
        assert updates[0].cached_tokens == cached and len(drafts) >= len(updates) - 2 and len(updates) < 16
    drafts.clear()
    model.generate(prompt, **GREEDY, use_mtp=False, custom_generate=speculate)
    assert not drafts


def test_a_checkpoint_without_them_is_an_error_only_if_they_are_asked_for(tmp_path, monkeypatch):
    model, loads = load(checkpoint(tmp_path, monkeypatch, 1, has_weights=False)), []
    monkeypatch.setattr(
        compat, "load_mtp_layers", lambda one, read=compat.load_mtp_layers: loads.append(1) or read(one)
    )
    expected = model.generate(TOKENS[:1], **GREEDY)
    assert torch.equal(model.generate(TOKENS[:1], **GREEDY, custom_generate=speculate), expected)
    with pytest.raises(ValueError, match="use_mtp needs"):
        model.generate(TOKENS[:1], **GREEDY, use_mtp=True, custom_generate=speculate)
    assert len(loads) == 1
