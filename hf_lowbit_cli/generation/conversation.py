"""A chat's turns, and the KV cache that spares the model from reading them again."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from hf_lowbit import compat
from hf_lowbit.text.chat import chat_tokens
from hf_lowbit.text.stops import AnswerStream
from hf_lowbit_cli.generation.settings import prepare_to_answer
from hf_lowbit_cli.generation.timing import with_graphs


class ContextFull(ValueError):
    pass


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, since an exception inside a pass would leave the cache half written."""
    interrupted = threading.Event()

    def note(*signal_and_frame: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


class Conversation:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, system: str | None = None) -> None:
        prepare_to_answer(model, tokenizer)
        self.model, self.tokenizer = model, tokenizer
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.cache: DynamicCache | None = None
        self.cached: list[int] = []

    def _cache_for(self, prompt: list[int]) -> DynamicCache | None:
        """Cut back to what the prompt starts with: a template may trim an earlier answer, or drop its reasoning."""
        cache, self.cache = self.cache, None
        pairs = zip(self.cached, prompt[:-1], strict=False)
        shared = next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(self.cached), len(prompt) - 1))
        if cache is None or shared == len(self.cached):
            return cache
        if not shared or not cache.is_croppable or any(cache.is_sliding) or compat.is_stateful(self.model):
            return None
        cache.crop(shared - len(self.cached))
        return cache

    def answer(self, text: str, max_new_tokens: int, graphs: bool = False, **settings: Any) -> None:
        """Prints the answer as it comes. Ctrl-C ends it, and what was said stays in the conversation."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = chat_tokens(self.tokenizer, messages)
        if positions := getattr(self.model.config.get_text_config(), "max_position_embeddings", None):
            if len(prompt) >= positions:
                raise ContextFull(f"the chat would have {len(prompt)} tokens, and the model takes {positions}")
            max_new_tokens = min(max_new_tokens, positions - len(prompt))
        if graphs:
            settings = with_graphs(self.model, settings, len(prompt) + max_new_tokens)
        if (cache := self._cache_for(prompt)) is not None:
            settings[compat.CACHE_ARGUMENT] = cache
        tokens = torch.tensor([prompt], device=self.model.device)

        def is_interrupted(ids: Tensor, scores: object, **unused: object) -> Tensor:
            return ids.new_full((len(ids),), interrupted.is_set(), dtype=torch.bool)

        printer = TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        answer = AnswerStream(self.tokenizer, self.model.generation_config.stop_strings, printer)
        with _deferred_interrupt() as interrupted:
            output = self.model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=max_new_tokens,
                streamer=answer,
                stopping_criteria=[is_interrupted, answer.is_stopped],
                stop_strings=None,
                return_dict_in_generate=True,
                **settings,
            )
        sequence = output.sequences[0].tolist()
        if type(cache := output.get(compat.CACHE_ARGUMENT)) is DynamicCache:
            self.cache, self.cached = cache, sequence[:-1]
        said = self.tokenizer.decode(answer.tokens, skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": said}]
