"""Keeps a stop string out of an answer, as OpenAI's API does. The server is sent tokens, so those are cut."""

import functools
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

PART_OF_A_CHARACTER = "\ufffd"


def before_stop(
    tokenizer: PreTrainedTokenizerBase, stops: Sequence[str], tokens: list[int], is_finished: bool
) -> list[int]:
    """Tokens for the text before the first stop string and, until the answer is finished, before what may begin one."""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    text = str(decode(tokens))

    def within(candidates: list[int], end: int) -> list[int]:
        counts = range(len(candidates), -1, -1)
        return candidates[: next(n for n in counts if text[:end].startswith(str(decode(candidates[:n]))))]

    if starts := [text.index(stop) for stop in stops if stop in text]:
        whole = within(tokens, min(starts))
        # The stop string may begin inside a token, whose characters are tokens too.
        (split,) = tokenizer.convert_ids_to_tokens(tokens[len(whole) : len(whole) + 1])
        characters = [tokenizer.convert_tokens_to_ids(character) for character in split]
        return within(whole + [token for token in characters if isinstance(token, int)], min(starts))
    if is_finished:
        return tokens
    text = text.rstrip(PART_OF_A_CHARACTER)
    begun = (size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size]))
    return within(tokens, len(text) - max(begun, default=0))
