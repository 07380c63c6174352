"""What one request may ask for. docs/server.md states each limit."""

from typing import Any

from hf_lowbit_cli.serving.errors import ApiError

BODY_BYTES = 32 << 20
ANSWERS = 128
"""Prompts times `n`."""
TOP_LOGPROBS = 20
ECHOED_LOGPROBS = 1 << 19
"""Of all of a request's prompts, with each token's alternatives."""
STOPS, STOP_CHARACTERS = 32, 256
SCHEMA_BYTES = 64 << 10
TEXTS = 2048
"""To embed or to rank."""
AUDIO_SECONDS, AUDIO_SAMPLES = 3600, 1 << 27
SLICE = 1 << 14
"""Characters that are tokenized at once while a text may be too long. A tokenizer takes 170 bytes for each."""
TOKENS_PER_CUT = 16
"""More than a cut between two slices can add."""


def too_long(param: str, found: object, context: int) -> ApiError:
    message = f"it has {found} tokens, and the context holds at most {context}. Send a shorter one"
    return ApiError(param, message, code="context_length_exceeded")


def check_text_length(param: str, text: str, tokenizer: Any, context: int) -> None:
    """Refuses a text that is far too long without tokenizing all of it."""
    if len(text) <= SLICE:
        return
    least = 0
    for start in range(0, len(text), SLICE):
        tokens = tokenizer.encode(text[start : start + SLICE], add_special_tokens=False, verbose=False)
        least += max(len(tokens) - TOKENS_PER_CUT, 1)
        if least > context:
            raise too_long(param, f"over {context}", context)
