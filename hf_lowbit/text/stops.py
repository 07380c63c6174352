"""Keeps a stop string out of an answer, as OpenAI's API does, for readers that take tokens and not text."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from hf_lowbit.text.detokenizer import Detokenizer


class AnswerStream(BaseStreamer):
    """A streamer for `generate` that passes on the tokens before a stop string.

    `is_stopped` is its stopping criterion. `generate` may ask it before it streams, and so make one token in vain.
    """

    def __init__(self, tokenizer: Any, stops: str | Iterable[str] | None, streamer: Any = None) -> None:
        stops = [stops] if isinstance(stops, str) else stops or []
        if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) for stop in stops):
            raise ValueError("stop strings must be a string or a list of strings")
        self.tokenizer, self.streamer, self.has_seen_prompt = tokenizer, streamer, False
        self.detokenizer = Detokenizer(tokenizer, stops) if any(stops) else None
        self.tokens: list[int] = []
        """Those that were passed on."""
        self.held: collections.deque[tuple[int, int]] = collections.deque()
        """Of each token that ends a character and waits: the tokens and the characters up to its end."""

    def is_stopped(self, ids: Tensor, scores: object = None, **unused: object) -> Tensor:
        return ids.new_full((len(ids),), self.detokenizer is not None and self.detokenizer.is_stopped, dtype=torch.bool)

    def put(self, value: Tensor) -> None:
        if self.has_seen_prompt:
            for token in value.flatten().tolist():
                self._push(token)
        elif self.streamer is not None:
            self.streamer.put(value)
        self.has_seen_prompt = True

    def end(self) -> None:
        if (text := self.detokenizer) is not None:
            text.finish()
            rest = text.tokens[len(self.tokens) :]
            self._pass_on(self._before(rest, text.text[: text.released]) if text.is_stopped else rest)
        if self.streamer is not None:
            self.streamer.end()

    def _push(self, token: int) -> None:
        if (text := self.detokenizer) is None:
            return self._pass_on([token])
        length = len(text.text)
        text.push(token)
        if len(text.text) > length:
            self.held.append((len(text.tokens), len(text.text)))
        while self.held and self.held[0][1] <= text.released:
            self._pass_on(text.tokens[len(self.tokens) : self.held.popleft()[0]])
        return None

    def _pass_on(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if self.streamer is not None and tokens:
            self.streamer.put(torch.tensor(tokens))

    def _before(self, rest: list[int], text: str) -> list[int]:
        """Tokens that finish `text`. The stop string may begin inside a token, whose characters are tokens too."""
        decode: Callable[..., str] = self.tokenizer.backend_tokenizer.decode

        def within(tokens: list[int]) -> list[int]:
            starts = (tokens[:count] for count in range(len(tokens), 0, -1))
            return next((one for one in starts if text.startswith(decode(self.tokens + one))), [])

        whole = within(rest)
        split = "".join(self.tokenizer.convert_ids_to_tokens(rest[len(whole) : len(whole) + 1]))
        characters = map(self.tokenizer.backend_tokenizer.token_to_id, split)
        return within(whole + [token for token in characters if token is not None])
