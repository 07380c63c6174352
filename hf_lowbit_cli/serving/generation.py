"""One request, as arguments of `generate`: its sampler picks each token, and its stop strings end the answer."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from hf_lowbit.text.stops import AnswerStream
from hf_lowbit_cli.serving.sampler import CUTS, Penalties, Sampler

DEFAULT_NEW_TOKENS = 1024


class Generation:
    def __init__(
        self, model: PreTrainedModel, processor: Any, inputs: dict[str, Any], asked: dict[str, Any], streamer: Any
    ) -> None:
        """What is not `asked` is as the model's generation config has it."""
        self.model = model
        self.inputs = {name: one.to(model.device) if isinstance(one, Tensor) else one for name, one in inputs.items()}
        if not inputs["input_ids"].numel():
            raise ValueError("the prompt is empty")
        # A decoder after an encoder starts from one token of its own.
        self.start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
            # In place, since the server reads it again to give "length" as the reason for stopping.
            asked["max_new_tokens"] = min(asked["max_new_tokens"], positions - self.start)
        self.settings = {name: value for name, value in asked.items() if value is not None}
        """Those that are left to `generate`."""
        if isinstance(biases := self.settings.get("sequence_bias"), dict):
            self.settings["sequence_bias"] = {tokens: float(bias) for tokens, bias in biases.items()}
        self.has_beams = self._take("num_beams", 1, leave=True) > 1
        self.answer = AnswerStream(getattr(processor, "tokenizer", processor), self._take("stop_strings"), streamer)
        self.criteria = [self.answer.is_stopped]
        # Transformers samples beams itself, and needs those settings.
        take = functools.partial(self._take, leave=self.has_beams)
        temperature, is_sampled = take("temperature", 1.0), take("do_sample")
        self.sampler = Sampler(
            temperature if is_sampled else 0,
            self.settings.pop("seed", None),
            Penalties(self._take("frequency_penalty", 0), self._take("presence_penalty", 0)),
            **{name: take(name) for name in CUTS},
        )

    def _take(self, name: str, default: Any = None, leave: bool = False) -> Any:
        value = (self.settings.get if leave else self.settings.pop)(
            name, getattr(self.model.generation_config, name, None)
        )
        return default if value is None else value

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves a greedy search only the sampler's token."""
        if self.has_beams:
            return self.sampler.penalties(ids[:, self.start :], scores)
        chosen = torch.full_like(scores, -torch.inf)
        chosen[0, self.sampler.pick(ids[:, self.start :], scores)] = 0
        return chosen

    def arguments(self) -> dict[str, Any]:
        ours = {"logits_processor": [self._choose], "stopping_criteria": self.criteria, "stop_strings": None}
        return self.settings | ours | {"do_sample": self.has_beams and self.sampler.temperature > 0}

    def run_alone(self) -> list[int]:
        if not self.has_beams:
            self.model.generate(**self.inputs, **self.arguments(), streamer=self.answer)
            return self.answer.tokens
        with torch.random.fork_rng():
            torch.manual_seed(self.sampler.generator.initial_seed())
            best = self.model.generate(**self.inputs, **self.arguments())[:1].cpu()
        self.answer.put(best[:, : self.start])
        self.answer.put(best[0, self.start :])
        self.answer.end()
        return self.answer.tokens


class ForStockServer:
    """A model's `generate` for an older server, which takes no engine, so that a request means the same there."""

    def __init__(self, model: PreTrainedModel, processor: Any) -> None:
        self.model, self.processor, self.generate = model, processor, model.generate

    def __call__(self, *arguments: Any, generation_config: GenerationConfig | None = None, **inputs: Any) -> Any:
        if (
            generation_config is None or "input_ids" not in inputs
        ):  # the call that `run_alone` makes, or a transcription
            return self.generate(*arguments, generation_config=generation_config, **inputs)
        inputs.pop("tokenizer", None)
        streamer, unset = inputs.pop("streamer", None), vars(GenerationConfig())
        asked = {name: value for name, value in vars(generation_config).items() if value != unset.get(name)}
        asked.setdefault("max_new_tokens", max(self.model.generation_config.max_new_tokens or 0, DEFAULT_NEW_TOKENS))
        generation = Generation(self.model, self.processor, inputs, asked, streamer)
        generation_config.max_new_tokens = asked["max_new_tokens"]
        return torch.tensor([inputs["input_ids"][0].tolist() + generation.run_alone()])
