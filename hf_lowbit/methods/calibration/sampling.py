"""Text that a model writes by itself, to be calibrated on."""

from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel
from transformers.utils import logging

from hf_lowbit.methods.calibration.batches import SEQUENCES, sequence_tokens

SEED = 0


class _Draw(LogitsProcessor):
    """Picks each token from the model's whole distribution by draws made beforehand, leaving torch's seed alone."""

    def __init__(self, draws: torch.Tensor, second_tokens: torch.Tensor, progress: Any) -> None:
        self.draws, self.second_tokens, self.progress = draws, second_tokens, progress

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        position = input_ids.shape[1]
        cumulative = scores.float().nan_to_num(0.0).softmax(-1).cumsum(-1)
        draws = self.draws[:, position, None].to(scores.device) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, draws).clamp(max=scores.shape[-1] - 1)
        if position == 1:
            forced = self.second_tokens[:, None].to(scores.device)
            tokens = torch.where(forced >= 0, forced, tokens)
        self.progress.update(len(tokens))
        return torch.zeros_like(scores).scatter_(1, tokens, 1.0)


def _openings(config: Any, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's first token, and its second or -1. A random token sets the subject and the language."""
    first = torch.randint(config.vocab_size, (SEQUENCES,), generator=generator, device="cpu")
    second = torch.full_like(first, -1)
    start = getattr(config, "bos_token_id", None)
    # Some models make sense only after their start token, and others never saw text that way, so half get one.
    if isinstance(start, int) and 0 <= start < config.vocab_size:
        second[::4] = first[::4]
        first[::2] = start
    return first, second


@torch.no_grad()
def sample_sequences(model: PreTrainedModel, at_once: int) -> torch.Tensor:
    """`[SEQUENCES, length]` tokens. It needs no tokenizer, so nothing is downloaded."""
    generator, length = torch.Generator().manual_seed(SEED), sequence_tokens(model)
    first, second = _openings(model.config.get_text_config(), generator)
    draws = torch.rand(SEQUENCES, length, generator=generator, dtype=torch.float32, device="cpu")
    # The checkpoint's own settings would end sequences early and narrow what they hold.
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    written = []
    try:
        with logging.tqdm(total=SEQUENCES * (length - 1), desc="Writing calibration text", unit="token") as progress:
            for rows in torch.arange(SEQUENCES, device="cpu").split(at_once):
                prompts = first[rows, None].to(model.device)
                tokens = model.generate(
                    input_ids=prompts,
                    attention_mask=torch.ones_like(prompts),
                    generation_config=GenerationConfig(max_new_tokens=length - 1, do_sample=False, use_cache=True),
                    logits_processor=[_Draw(draws[rows], second[rows], progress)],
                )
                written.append(tokens.cpu())
    finally:
        model.generation_config = own_settings
    return torch.cat(written)
