"""Runs the server's requests on the model. The messages are those of Transformers' `EngineClient`."""

import dataclasses
import logging
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.generation.streamers import BaseStreamer

from hf_lowbit_cli.serving.batch import Batch, Sequence, can_batch
from hf_lowbit_cli.serving.generation import Generation

logger = logging.getLogger("hf_lowbit")
BATCHED_SETTINGS = frozenset(
    {"max_new_tokens", "min_new_tokens", "bos_token_id", "eos_token_id", "pad_token_id"}
    | {"repetition_penalty", "sequence_bias"}
)
"""Beside the sampler's and stop strings. A request with any other, such as `num_beams`, runs alone."""


@dataclasses.dataclass
class Request:
    id: int
    is_streamed: bool
    is_cancelled: bool = False

    def has_left(self, ids: Tensor, scores: object = None, **unused: object) -> Tensor:
        return ids.new_full((len(ids),), self.is_cancelled, dtype=torch.bool)


class Cancelled(Exception):
    pass


class _Streamer(BaseStreamer):
    def __init__(self, request: Request, results: queue.SimpleQueue[Any]) -> None:
        self.request, self.results, self.has_seen_prompt = request, results, False

    def put(self, value: Tensor) -> None:
        if self.request.is_cancelled:
            raise Cancelled
        if self.has_seen_prompt:
            tokens = value.flatten().tolist()
            self.results.put(([self.request.id] * len(tokens), tokens, []))
        self.has_seen_prompt = True

    def end(self) -> None:
        pass


class Engine:
    """The server's thread calls `put` and reads `results`. One other thread calls `work`, over and over."""

    def __init__(
        self, model: PreTrainedModel, processor: PreTrainedTokenizerBase | ProcessorMixin, batch_size: int
    ) -> None:
        self.model, self.processor, self.batch_size = model, processor, batch_size
        self.can_batch, self.batch = can_batch(model), Batch(model)
        self.waiting: queue.SimpleQueue[tuple[Request, Callable[..., None], list[Any]]] = queue.SimpleQueue()
        self.unfinished: dict[int, Request] = {}
        self.running: dict[Sequence, tuple[Request, Generation]] = {}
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
        streamer = _Streamer(request, self.results) if request.is_streamed else None
        generation = Generation(self.model, self.processor, inputs, asked, streamer)
        generation.criteria.append(request.has_left)
        if self.can_batch and generation.settings.keys() <= BATCHED_SETTINGS and not generation.has_beams:
            sequence = self.batch.add(generation.inputs["input_ids"], generation.answer, **generation.arguments())
            self.running[sequence] = request, generation
            self._end_finished()
        else:
            self._finish(request, generation.run_alone())

    def _step(self) -> None:
        try:
            self.batch.step()
        except Exception as error:  # such as running out of memory, which leaves the shared cache half written
            for sequence in self.running:
                sequence.error, sequence.is_finished = error, True
        self._end_finished()

    def _end_finished(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.is_finished]:
            request, generation = self.running.pop(sequence)
            self.batch.remove(sequence)
            self._finish(request, sequence.error or generation.answer.tokens)
