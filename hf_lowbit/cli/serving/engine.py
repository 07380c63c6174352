"""Runs the server's requests on the model. The messages are those of Transformers' `EngineClient`."""

import dataclasses
import functools
import logging
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, StopStringCriteria
from transformers.generation.streamers import BaseStreamer

from hf_lowbit.cli.serving.batch import Batch, Sequence, can_batch
from hf_lowbit.cli.serving.stops import before_stop

logger = logging.getLogger("hf_lowbit")
BATCHED_SETTINGS = frozenset(
    {"max_new_tokens", "min_new_tokens", "eos_token_id", "stop_strings", "repetition_penalty", "sequence_bias"}
    | {"do_sample", "temperature", "top_k", "top_p", "min_p", "seed"}
)
"""A request with any other, such as `num_beams`, runs alone."""


@dataclasses.dataclass
class Request:
    id: int
    is_streamed: bool
    prompt_length: int = 0
    is_cancelled: bool = False
    shown: Callable[[list[int], bool], list[int]] = lambda tokens, is_finished: tokens
    """What the client may see of the answer so far."""
    sent: int = 0

    def stream(self, results: queue.SimpleQueue[Any], answer: list[int], is_finished: bool = False) -> None:
        if self.is_streamed and (new := self.shown(answer, is_finished)[self.sent :]):
            self.sent += len(new)
            results.put(([self.id] * len(new), new, []))


class Cancelled(Exception):
    pass


class _Streamer(BaseStreamer):
    def __init__(self, request: Request, results: queue.SimpleQueue[Any]) -> None:
        self.request, self.results, self.has_seen_prompt = request, results, False
        self.answer: list[int] = []

    def put(self, value: Tensor) -> None:
        if self.request.is_cancelled:
            raise Cancelled
        if self.has_seen_prompt:
            self.answer += value.flatten().tolist()
            self.request.stream(self.results, self.answer)
        self.has_seen_prompt = True

    def end(self) -> None:
        pass


def _settings(asked: dict[str, Any], defaults: GenerationConfig) -> dict[str, Any]:
    """What a client of OpenAI's API means by them. The server has filled in the model's defaults."""
    settings = {name: value for name, value in asked.items() if value is not None}
    changed = {name for name, value in settings.items() if value != getattr(defaults, name, None)}
    if changed & {"temperature", "top_p"} and "do_sample" not in changed and settings.get("temperature") != 0:
        settings["do_sample"] = True
    if isinstance(biases := settings.get("sequence_bias"), dict):
        settings["sequence_bias"] = {tokens: float(bias) for tokens, bias in biases.items()}
    return settings


class Engine:
    """The server's thread calls `put` and reads `results`. One other thread calls `work`, over and over."""

    def __init__(
        self, model: PreTrainedModel, processor: PreTrainedTokenizerBase | ProcessorMixin, batch_size: int
    ) -> None:
        self.model, self.processor, self.batch_size = model, processor, batch_size
        self.can_batch, self.batch = can_batch(model), Batch(model)
        self.waiting: queue.SimpleQueue[tuple[Request, Callable[..., None], list[Any]]] = queue.SimpleQueue()
        self.unfinished: dict[int, Request] = {}
        self.running: dict[Sequence, Request] = {}
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """Of (the ids of streaming requests, a token for each, [(a finished request's id, its result or error)])."""

    def put(self, message: tuple[Any, ...]) -> None:
        method, request_id, *arguments = message
        if method != "cancel":
            request = self.unfinished[request_id] = Request(request_id, is_streamed=arguments.pop())
            starts: dict[str, Callable[..., None]] = {"generate": self._generate, "submit": self._call}
            self.waiting.put((request, starts[method], arguments))
        elif (cancelled := self.unfinished.get(request_id)) is not None:
            cancelled.is_cancelled = True

    @torch.no_grad()
    def work(self) -> None:
        """Starts a request if one waits and there is room, or else decodes a token. Idle, it waits up to a second."""
        if self.running and (self.waiting.empty() or len(self.running) >= self.batch_size):
            return self._step()
        try:
            request, start, arguments = self.waiting.get(timeout=1)
        except queue.Empty:
            return None
        try:
            if request.is_cancelled:
                raise Cancelled
            start(request, *arguments)
        except Exception as error:
            self._finish(request, error)

    def _finish(self, request: Request, result: object) -> None:
        if isinstance(result, Exception) and not isinstance(result, ValueError | Cancelled):
            logger.error("A request failed", exc_info=result)
        del self.unfinished[request.id]
        self.results.put(([], [], [(request.id, result)]))

    def _call(self, request: Request, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        streaming = {"streamer": _Streamer(request, self.results)} if request.is_streamed else {}
        self._finish(request, function(self.model, self.processor, *arguments, **streaming))

    def _generate(self, request: Request, inputs: dict[str, Any], asked: dict[str, Any]) -> None:
        inputs = {name: one.to(self.model.device) if isinstance(one, Tensor) else one for name, one in inputs.items()}
        request.prompt_length = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        if not inputs["input_ids"].numel():
            raise ValueError("the prompt is empty")
        if positions := getattr(self.model.config.get_text_config(), "max_position_embeddings", None):
            # In place, since the server reads it again to give "length" as the reason for stopping.
            asked["max_new_tokens"] = min(asked["max_new_tokens"], positions - request.prompt_length)
        settings = _settings(asked, self.model.generation_config)
        is_batched = self.can_batch and settings.keys() <= BATCHED_SETTINGS
        if "seed" in settings:
            torch.manual_seed(settings.pop("seed"))
        criteria: list[Callable[..., Tensor]] = []
        if stops := settings.pop("stop_strings", self.model.generation_config.stop_strings):
            tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
            stops = [stops] if isinstance(stops, str) else stops
            criteria.append(StopStringCriteria(tokenizer, stops))
            request.shown = functools.partial(before_stop, tokenizer, [*filter(None, stops)])
        criteria.append(lambda ids, scores: ids.new_full((len(ids),), request.is_cancelled, dtype=torch.bool))
        settings |= {"stopping_criteria": criteria, "stop_strings": None}
        if is_batched and self.model.generation_config.num_beams in (None, 1):
            sequence = self.batch.add(inputs["input_ids"], **settings)
            self.running[sequence] = request
            self._report([sequence])
        else:
            streamer = _Streamer(request, self.results) if request.is_streamed else None
            answer = self.model.generate(**inputs, **settings, streamer=streamer)[0, request.prompt_length :]
            self._answer(request, answer.tolist())

    def _answer(self, request: Request, tokens: list[int]) -> None:
        request.stream(self.results, tokens, is_finished=True)
        self._finish(request, request.shown(tokens, True))

    def _step(self) -> None:
        try:
            self.batch.step()
        except Exception as error:  # such as running out of memory, which leaves the shared cache half written
            for sequence in self.running:
                sequence.error, sequence.is_finished = error, True
        self._report(list(self.running))

    def _report(self, sequences: list[Sequence]) -> None:
        """Sends the newest token of each, and ends those that are finished."""
        for sequence in sequences:
            request = self.running[sequence]
            answer = sequence.ids[0, request.prompt_length :].tolist()
            if not sequence.is_finished:
                request.stream(self.results, answer)
                continue
            self.batch.remove(sequence)
            del self.running[sequence]
            if sequence.error is None:
                self._answer(request, answer)
            else:
                self._finish(request, sequence.error)
