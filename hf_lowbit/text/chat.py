"""Messages of plain text, through a model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

PROBE = "lowbitprobe"
ANSWER_PROBE = "lowbitanswer"


def _content(text: str, in_parts: bool) -> Any:
    return [{"type": "text", "text": text}] if in_parts else text


def takes_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some vision-language models' templates print only typed parts, and drop a string without a word."""
    for in_parts in (False, True):
        turn = [{"role": "user", "content": _content(PROBE, in_parts)}]
        if PROBE in tokenizer.apply_chat_template(turn, tokenize=False):
            return in_parts
    raise ValueError("the model's chat template leaves out the user's text")


def chat_tokens(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """The prompt for the answer that comes next."""
    in_parts = takes_parts(tokenizer)
    turns = [{**message, "content": _content(message["content"], in_parts)} for message in messages]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The control token that the chat template puts after the last answer."""
    if not tokenizer.chat_template:
        return None
    try:
        in_parts = takes_parts(tokenizer)
        said = {"user": PROBE, "assistant": ANSWER_PROBE}
        turns = [{"role": role, "content": _content(text, in_parts)} for role, text in said.items()]
        chat = tokenizer.apply_chat_template(turns, tokenize=False)
    except (TemplateError, TypeError, ValueError):  # some templates take only a question, or only an image
        return None
    after = str(chat).partition(ANSWER_PROBE)[2].lstrip()
    marks = [(mark, token) for mark, token in tokenizer.get_added_vocab().items() if mark and after.startswith(mark)]
    return max(marks)[1] if marks else None
