"""Log-probabilities, in the two shapes that OpenAI's API has."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from hf_lowbit.engine.request import Logprob
from hf_lowbit_cli.serving.grammar import Grammars

LEAST = -9999.0
"""Stands for minus infinity, which JSON lacks."""


class Spelling:
    """Each token's own text."""

    def __init__(self, tokenizer: Any, grammars: Grammars) -> None:
        self.decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        self.grammars = grammars
        # SentencePiece drops the space of a text's first token.
        self.before = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.bytes = functools.cache(self._bytes)

    def _bytes(self, token: int) -> bytes:
        text = str(self.decode([*self.before, token]).removeprefix(self.decode(self.before)))
        if "\ufffd" in text:  # a part of a character
            with contextlib.suppress(ValueError):
                return self.grammars.tokens.decode_bytes([token])
        return text.encode()

    def text(self, token: int) -> str:
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))

    def length(self, token: int) -> int:
        """How many characters begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes(token))

    def for_chat(self, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self.text(token), "logprob": max(logprob, LEAST), "bytes": list(self.bytes(token))}

        return [entry(*one[:2]) | {"top_logprobs": [entry(*top) for top in one.top]} for one in logprobs]

    def for_completion(self, logprobs: Sequence[Logprob | int], offset: int) -> tuple[dict[str, list[Any]], int]:
        """Also the offset after them. A prompt's first token is a bare id, since nothing predicts it."""
        table: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for one in logprobs:
            token, logprob, top = one if isinstance(one, Logprob) else (one, None, None)
            likely = None
            if logprob is not None:  # the likelier of two tokens with one text comes last, and stays
                ranked = sorted([*(top or ()), (token, logprob)], key=lambda pair: pair[1])
                likely = dict(reversed({self.text(other): max(score, LEAST) for other, score in ranked}.items()))
            row = (self.text(token), None if logprob is None else max(logprob, LEAST), likely, max(offset, 0))
            for column, value in zip(table.values(), row, strict=True):
                column.append(value)
            offset += self.length(token)
        return table, offset
