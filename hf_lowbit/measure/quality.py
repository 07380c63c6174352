"""How far a causal language model's predictions are from the float model's."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch

from hf_lowbit.planning.text import read_text

DEFAULT_WINDOWS = 8
DEFAULT_WINDOW_TOKENS = 512


@dataclasses.dataclass(frozen=True)
class Quality:
    perplexity: float
    float_perplexity: float
    kl_divergence: float
    """Mean over positions of KL(float model || this model), in nats."""
    top1_agreement: float
    windows: int
    window_tokens: int

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return (
            f"perplexity       {self.perplexity:.3f} (float32: {self.float_perplexity:.3f})\n"
            f"KL divergence    {self.kl_divergence:.4f}\n"
            f"top-1 agreement  {self.top1_agreement:.1%}\n"
            f"on the first {self.windows} windows of {self.window_tokens} tokens"
        )


def read_windows(
    path: str, tokenizer: Any, windows: int = DEFAULT_WINDOWS, window_tokens: int = DEFAULT_WINDOW_TOKENS
) -> torch.Tensor:
    """The first tokens of a text file as `[windows, window_tokens]`. A short file gives fewer or shorter ones."""
    tokens = tokenizer(read_text(path), add_special_tokens=False, verbose=False).input_ids
    window_tokens = min(window_tokens, len(tokens))
    if window_tokens < 2:
        raise ValueError(f"a window needs at least 2 tokens, and {path} gives {window_tokens}")
    windows = min(windows, len(tokens) // window_tokens)
    return torch.tensor(tokens[: windows * window_tokens]).reshape(windows, window_tokens)


@torch.no_grad()
def window_logits(model: Any, windows: torch.Tensor) -> Iterable[torch.Tensor]:
    for window in windows:
        yield model(window[None].to(model.device), use_cache=False).logits[0].cpu()


def compare(logits: Iterable[torch.Tensor], float_logits: Iterable[torch.Tensor], windows: torch.Tensor) -> Quality:
    """Scores one `[window_tokens, vocabulary]` tensor of logits per window against the float model's."""
    totals = torch.zeros(4, dtype=torch.float64)
    for window, ours, theirs in zip(windows, logits, float_logits, strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"the models' vocabularies differ: {ours.shape[-1]} and {theirs.shape[-1]} tokens")
        ours, theirs = (values[:-1].float().log_softmax(-1) for values in (ours, theirs))
        following = window[1:, None]
        totals += torch.stack(
            [
                -ours.gather(1, following).mean(),
                -theirs.gather(1, following).mean(),
                torch.where(theirs > -torch.inf, theirs.exp() * (theirs - ours), 0.0).sum(-1).mean(),
                (ours.argmax(-1) == theirs.argmax(-1)).float().mean(),
            ]
        )
    loss, float_loss, divergence, agreement = (totals / len(windows)).tolist()
    return Quality(math.exp(loss), math.exp(float_loss), divergence, agreement, *windows.shape)


def measure_quality(model: Any, float_model: Any, windows: torch.Tensor) -> Quality:
    return compare(window_logits(model, windows), window_logits(float_model, windows), windows)
