"""What running a model takes, found by running it on the meta device, where tensors have shapes and no values."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import logging

from hf_lowbit.compat import follows_experts_protocol
from hf_lowbit.engine.fused.report import bytes_saved
from hf_lowbit.nn.model_config import layer_values
from hf_lowbit.nn.weights import find_weights
from hf_lowbit.planning.inputs import example_inputs

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
SHORT_PROMPT = 8
CALLS_PER_MODULE = 300
"""More than this means a Python loop over the tokens, as in a recurrent layer, which would take minutes."""
CALLS_PER_EXPERT = 10


class Workload(NamedTuple):
    """For one sequence."""

    kv_cache_bytes: int
    activation_bytes: int
    """The most that reading the whole context at once holds, beyond the weights and the cache."""
    kv_bytes_saved: int = 0
    """What `kv_bits` has taken off a cache of floats."""
    step_calls: int = 0
    """Calls into torch for one new token; 0 if the model does not decode."""
    step_reads: Mapping[str, float] = {}
    """The share of each parameter that one new token reads."""
    caveat: str | None = None
    """Why the cache's size is an estimate, where it is one."""

    def bytes_for(self, batch_size: int) -> int:
        return batch_size * (self.kv_cache_bytes + self.activation_bytes)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)
    elif type(value).__name__.endswith(("Cache", "Layer")) and not isinstance(value, nn.Module):
        yield from tensors_in(vars(value))


def cache_bytes(cache: Any) -> int:
    """Keys, values and recurrent states, without the counters that a cache keeps beside them."""
    return sum({id(tensor): tensor.nbytes for tensor in tensors_in(cache) if tensor.ndim > 1}.values())


class _Tracer(TorchFunctionMode):
    """Follows the bytes that are alive, and answers with zeros when the model asks for a value."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(parameter.untyped_storage()): name for name, parameter in model.named_parameters()}
        self.alive = {*self.names, *(id(buffer.untyped_storage()) for buffer in model.buffers())}
        self.most_calls = CALLS_PER_MODULE * sum(1 for _ in model.modules())
        self.held = self.peak = self.calls = 0
        self.reads: dict[str, float] = {}

    def _release(self, key: int, size: int) -> None:
        self.alive.discard(key)
        self.held -= size

    def _answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if isinstance(first, torch.Tensor) and first.is_meta:
            if name in ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "nonzero"):
                zeros = torch.zeros((), dtype=first.dtype, device="cpu").expand(first.shape)
                return func(zeros, *args[1:], **kwargs)
            if name == "__contains__":
                return False
            if func is functional.scaled_dot_product_attention and len(args) > 2:
                # The fused kernels never hold the matrix of scores, which the meta device would make.
                return first.new_empty(*first.shape[:-1], args[2].shape[-1])
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._answer(func, args, kwargs or {})
        made = list(tensors_in(result))
        self.calls += bool(made)
        if self.calls > self.most_calls:
            raise TimeoutError("it loops over the tokens")
        for tensor in tensors_in(args) if made and func is not functional.embedding else ():
            if name := self.names.get(id(tensor.untyped_storage())):
                self.reads[name] = 1.0
        for storage in (tensor.untyped_storage() for tensor in made):
            if id(storage) not in self.alive:
                self.alive.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result


def _route_experts(model: nn.Module, tracer: _Tracer) -> None:
    """Which experts get a token depends on values, so each mixture gets a stand-in that spreads tokens evenly."""
    stacks: dict[nn.Module, list[Any]] = {}
    for weight in find_weights(model).values():
        if len(weight.shape) == 3 and follows_experts_protocol(type(weight.module)):
            stacks.setdefault(weight.module, []).append(weight)

    def forward(weights: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden_states, top_k_index, top_k_weights = *args, *kwargs.values()
        share = min(top_k_index.shape[-1] / weights[0].shape[0], 1.0)
        tracer.reads |= dict.fromkeys((weight.name for weight in weights), share)
        tracer.calls += CALLS_PER_EXPERT * top_k_index.shape[-1]
        outputs = hidden_states.new_empty(*top_k_index.shape, hidden_states.shape[-1])
        return (outputs * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)

    for module, weights in stacks.items():
        module.forward = functools.partial(forward, weights)


def _trace(model: PreTrainedModel, length: int, kv_bits: int | None = None) -> Workload:
    """Reads `length` tokens at once and then decodes one more, as `generate` does."""
    accepted, tracer = inspect.signature(model.forward).parameters, _Tracer(model)
    is_pair = "decoder_input_ids" in accepted
    token_argument = "decoder_input_ids" if is_pair else "input_ids"
    cache_argument = next((name for name in CACHE_ARGUMENTS if name in accepted and model.can_generate()), None)
    options: dict[str, Any] = {"use_cache": True} if cache_argument else {}
    options |= {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
    _route_experts(model, tracer)
    with torch.no_grad(), torch.device("meta"), tracer:
        output = model(**example_inputs(model, length), **options)
        cache = getattr(output, cache_argument, None) if cache_argument else None
        size, peak = cache_bytes(cache), tracer.peak
        if cache_argument is None or not size:
            return _from_fields(model, length, "the model returns no cache")._replace(activation_bytes=peak)
        saved = bytes_saved(model, cache, kv_bits)
        options |= {token_argument: torch.zeros(1, 1, dtype=torch.long), cache_argument: cache}
        options |= {"encoder_outputs": BaseModelOutput(output.encoder_last_hidden_state)} if is_pair else {}
        tracer.calls, tracer.reads = 0, {}
        # A context that fills a table of positions has no next token.
        with contextlib.suppress(Exception):
            model(**options)
            return Workload(size - saved, max(peak - size, 0), saved, tracer.calls, tracer.reads)
        return Workload(size - saved, max(peak - size, 0), saved)


def _extrapolated(model: PreTrainedModel, length: int, kv_bits: int | None, cause: Exception) -> Workload:
    short, longer = _trace(model, SHORT_PROMPT, kv_bits), _trace(model, 2 * SHORT_PROMPT, kv_bits)
    steps = length / SHORT_PROMPT - 1
    cache, activations, saved = (max(a + round((b - a) * steps), 0) for a, b in zip(short[:3], longer[:3], strict=True))
    caveat = None if short.kv_cache_bytes == longer.kv_cache_bytes else f"extrapolated from short prompts ({cause})"
    return Workload(cache, activations, saved, short.step_calls, short.step_reads, short.caveat or caveat)


def plain_kv_cache_values(config: PreTrainedConfig, length: int) -> int:
    """How many numbers one sequence's keys and values are, under plain attention."""
    text = config.get_text_config(decoder=True)
    fields = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    layers, hidden, heads, key_heads, head_size = (max(layer_values(text, field), default=0) for field in fields)
    width = (key_heads or heads) * (head_size or hidden // max(heads, 1))
    return 2 * layers * width * length * (2 if config.is_encoder_decoder else 1)


def _from_fields(model: PreTrainedModel, length: int, cause: str) -> Workload:
    hidden = max(layer_values(model.config.get_text_config(decoder=True), "hidden_size"), default=0)
    widest = max((weight.shape[-2] for weight in find_weights(model).values() if ".0." in weight.name), default=0)
    itemsize = cast(torch.dtype, model.config.dtype).itemsize
    cache = plain_kv_cache_values(model.config, length) if model.can_generate() else 0
    caveat = f"plain attention is assumed, since {cause}" if model.can_generate() else None
    return Workload(cache * itemsize, (4 * hidden + 3 * widest) * length * itemsize, caveat=caveat)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What a model says of its inputs here is not about the user's."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def measure_workload(model: PreTrainedModel, context_length: int, kv_bits: int | None = None) -> Workload:
    """The model is a float skeleton that will not be loaded: running it changes its buffers and experts."""
    with _quietly():
        try:
            workload = _trace(model, context_length, kv_bits)
            if workload.kv_cache_bytes and not (workload.step_calls or workload.caveat):
                short = _trace(model, SHORT_PROMPT)
                return workload._replace(step_calls=short.step_calls, step_reads=short.step_reads)
            return workload
        except Exception as error:
            try:
                return _extrapolated(model, context_length, kv_bits, error)
            except Exception:
                return _from_fields(model, context_length, "the model does not run without its weights")
