"""Picks one request's tokens, with settings that mean what they do in OpenAI's API."""

import dataclasses
from typing import Any

import torch
import transformers
from torch import Tensor

from hf_lowbit.engine.speculative.sampling import with_fast_top_p

LARGEST_PENALTY = 2
CUTS: dict[str, tuple[Any, float | None]] = {
    "top_h": (transformers.TopHLogitsWarper, None),
    "top_k": (transformers.TopKLogitsWarper, 0),
    "top_p": (transformers.TopPLogitsWarper, 1),
    "min_p": (transformers.MinPLogitsWarper, 0),
    "typical_p": (transformers.TypicalLogitsWarper, 1),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, 0),
    "eta_cutoff": (transformers.EtaLogitsWarper, 0),
}
"""In `generate`'s order: each setting that leaves out unlikely tokens, its class, and the value that turns it off."""


@dataclasses.dataclass(frozen=True)
class Penalties:
    """Subtracted from a token's logit: `frequency` for each use in the answer, and `presence` once if there is any."""

    frequency: float = 0.0
    presence: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float) and abs(value) <= LARGEST_PENALTY):
                raise ValueError(f"{name}_penalty must be from -{LARGEST_PENALTY} to {LARGEST_PENALTY}, not {value!r}")

    def __call__(self, answers: Tensor, logits: Tensor) -> Tensor:
        """For `answers [rows, length]`, without their prompts, and `logits [rows, vocabulary]`."""
        if not (self.frequency or self.presence):
            return logits
        uses = torch.zeros_like(logits).scatter_add_(1, answers, torch.ones_like(answers, dtype=logits.dtype))
        return logits - self.frequency * uses - self.presence * (uses > 0)


class Sampler:
    """Has its own generator, so a seed gives the same answer in any company and reaches no other request."""

    def __init__(
        self,
        temperature: float = 1.0,
        seed: int | None = None,
        penalties: Penalties | None = None,
        **cuts: float | None,
    ) -> None:
        """A temperature of 0 is greedy. `cuts` are named in `CUTS`."""
        if not (isinstance(temperature, int | float) and 0 <= temperature < torch.inf):
            raise ValueError(f"the temperature must be 0 or more, not {temperature!r}")
        self.temperature, self.penalties, self.generator = temperature, penalties or Penalties(), torch.Generator()
        if seed is None:
            self.generator.seed()
        elif isinstance(seed, int):
            self.generator.manual_seed(seed % 2**64)
        else:
            raise ValueError(f"the seed must be a whole number, not {seed!r}")
        used = [
            kind(cuts[name]) for name, (kind, off) in CUTS.items() if temperature and cuts.get(name) not in (None, off)
        ]
        self.cuts = with_fast_top_p(transformers.LogitsProcessorList(used))

    def pick(self, answer: Tensor, logits: Tensor) -> int:
        """The token that follows `answer [1, length]`, from float32 `logits [1, vocabulary]`."""
        scores = self.penalties(answer, logits)
        if not self.temperature:
            return int(scores.argmax())
        # From the top, so that a tiny temperature cannot overflow.
        scores = (scores - scores.max()) / max(self.temperature, torch.finfo(scores.dtype).tiny)
        for cut in self.cuts:
            scores = cut(answer, scores)
        probabilities = scores[0].softmax(-1).cpu()
        possible = probabilities.nonzero()[:, 0]
        return int(possible[torch.multinomial(probabilities[possible], 1, generator=self.generator)])
