"""What a caller asks of the engine, and what it gets back."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from hf_lowbit.engine.sampler import Sampler
from hf_lowbit.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "error"]


class Picker(Protocol):
    def pick(self, logits: Tensor) -> int:
        """The next token, from float32 `logits [vocabulary]`, which it leaves as they are. The token is final."""


class Processor(Protocol):
    """Changes one request's logits, as a grammar does. The two methods are called in turn, once for each new token."""

    def __call__(self, logits: Tensor) -> Tensor:
        """It may change float32 `logits [vocabulary]` in place."""

    def accept(self, token: int) -> bool | None:
        """Takes note of the token that was picked. True ends the answer."""


@dataclasses.dataclass(eq=False)
class Request:
    """Its sampler, processors and detokenizer have a state, so they serve this request alone."""

    prompt: Sequence[int]
    max_new_tokens: int
    """With 0, the prompt is only read. The model's last position ends an answer too."""
    sampler: Picker = dataclasses.field(default_factory=lambda: Sampler(temperature=0))
    end_tokens: Collection[int] = ()
    """One of them ends the answer. It is among the tokens, and has no text."""
    processors: Sequence[Processor] = ()
    detokenizer: Detokenizer | None = None
    """Gives the text, and has the stop strings."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each new one; `None` for no log-probabilities at all."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What else the processor made for this prompt, such as `pixel_values`, with a batch of one."""


class Logprob(NamedTuple):
    """Under the model's own distribution, before any processor, penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclasses.dataclass
class Update:
    """What one step has added to a request's answer."""

    request: Request
    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str = ""
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    """One for each of `tokens`."""
    prompt_logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    """In a request's first update: one for each of the prompt's tokens but the first."""
    cached_tokens: int = 0
    """How many of the prompt's tokens did not have to be read."""
    finish_reason: FinishReason | None = None
    """Set in a request's last update."""
    error: Exception | None = None
