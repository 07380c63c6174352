"""An answer's tokens as text, one at a time, up to a stop string."""

from collections.abc import Iterable, Sequence

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

CONTEXT_LENGTHS = range(8, 12)


class Detokenizer:
    """A stop string cannot begin in the prompt.

    A special token has no text, and stops the answer only if it is a whole stop string.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stops: Iterable[str] = (),
        prompt: Sequence[int] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        """With a `prompt`, the text is what follows the prompt's, so a first word keeps its space."""
        self.backend, self.stream = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=skip_special_tokens)
        # A decoder that starts inside a character may spoil all the bytes that follow.
        tails = [list(prompt[-count:]) for count in CONTEXT_LENGTHS]
        self.context = next((tail for tail in tails if not self.backend.decode(tail).startswith("\ufffd")), tails[0])
        self.skips_special_tokens = skip_special_tokens
        self.context_length = sum(len(self.stream.step(self.backend, token) or "") for token in self.context)
        self.stops = [stop for stop in stops if stop]
        self.stop_tokens = {token for mark, token in tokenizer.get_added_vocab().items() if mark in self.stops}
        self.tokens: list[int] = []
        self.text = ""
        """Of every token so far, short of an unfinished character."""
        self.released = 0
        """How much of `text` has been returned."""
        self.is_stopped = False

    def push(self, token: int) -> str:
        """The text that this token settles. What may begin a stop string is held back."""
        if self.is_stopped:
            return ""
        if token in self.stop_tokens:
            rest, self.is_stopped = self.finish(), True
            return rest
        self.tokens.append(token)
        self.text += self.stream.step(self.backend, token) or ""
        held = self.text[self.released :]
        begun = (
            size for stop in self.stops for size in range(min(len(stop), len(held) + 1)) if held.endswith(stop[:size])
        )
        return self._release(len(self.text) - max(begun, default=0))

    def finish(self) -> str:
        """What was held back, once no token will follow."""
        if self.is_stopped:
            return ""
        self.text = self.backend.decode(self.context + self.tokens, self.skips_special_tokens)[self.context_length :]
        return self._release(len(self.text))

    def _release(self, end: int) -> str:
        start = self.released
        found = [index for stop in self.stops if (index := self.text.find(stop, start)) >= 0]
        self.is_stopped, self.released = bool(found), min(found, default=end)
        return self.text[start : self.released]
