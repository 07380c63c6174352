"""`quantize`: packs a model that is already loaded."""

import copy
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.config import QUANT_METHOD, LowBitConfig
from hf_lowbit.hf.job import LoadJob
from hf_lowbit.hf.loading import refuse_non_finite
from hf_lowbit.hf.quantizer import LowBitQuantizer
from hf_lowbit.methods.data_free import largest_magnitude
from hf_lowbit.model import modules
from hf_lowbit.model.devices import prepare_backends
from hf_lowbit.planning.fitting import fit
from hf_lowbit.recipe.assignment import Assignment
from hf_lowbit.recipe.packing import weight_named

Model = TypeVar("Model", bound=nn.Module)


def _check(model: nn.Module, assignment: Assignment) -> None:
    """Whatever can fail does so here, while the model is still whole."""
    if not assignment.targets:
        state = "is already quantized" if modules.packed_schemes(model) else "has no layer that this config packs"
        raise ValueError(f"the model {state}")
    refuse_non_finite(model)
    for name, target in assignment.targets.items():
        tensor = weight_named(model, name).tensor
        try:
            if tensor.is_meta:
                raise ValueError("it is offloaded or not loaded; pass the config to `from_pretrained` instead")
            largest_magnitude(tensor.detach(), target.scheme)
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from None


def _continuing(model: nn.Module, config: LowBitConfig | None) -> LowBitConfig:
    """Packing a partly packed model again keeps the settings that the caller leaves open."""
    earlier = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if not isinstance(earlier, LowBitConfig):
        return config or LowBitConfig()
    if config is None:
        return earlier.replace(calibration=None, max_size=None, compute_dtype="auto")
    left_open = [field for field in ("backend", "int8_activations", "kv_bits") if getattr(config, field) == "auto"]
    return config.replace(**{field: getattr(earlier, field) for field in left_open})


def _is_part_of_a_transformers_model(model: nn.Module) -> bool:
    from_transformers = any(type(module).__module__.startswith("transformers.") for module in model.modules())
    return from_transformers and not isinstance(model, PreTrainedModel)


def _own_config(model: nn.Module) -> None:
    """Models made from one config object share it, and only this one is about to be marked as packed."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)


def quantize(model: Model, config: LowBitConfig | None = None) -> Model:
    """Packs the float layers of a model in place and returns it. It keeps its dtype unless `compute_dtype` is set."""
    if not isinstance(model, nn.Module) or not isinstance(config, LowBitConfig | None):
        raise TypeError(f"quantize takes a model and a LowBitConfig, not {type(model).__name__} and {config!r}")
    modules.refuse_adapters(model)
    config = _continuing(model, config).replace(record=None)
    method = getattr(model, "quantization_method", QUANT_METHOD)
    if method != QUANT_METHOD:
        raise ValueError(f"the model is already quantized with {getattr(method, 'value', method)}")
    assignment = fit(model, config, None, loaded=True)
    _check(model, assignment)
    job = LoadJob(config)
    job.pack_in_place(model, assignment)
    if isinstance(config.compute_dtype, torch.dtype):
        _cast_parameters(model, config.compute_dtype)
    if isinstance(model, PreTrainedModel):
        _attach_quantizer(model, job)
    else:
        prepare_backends(model, config)
    if _is_part_of_a_transformers_model(model):
        warnings.warn(
            "This is part of a Transformers model, whose `save_pretrained` will not know that it is packed and would "
            "write a checkpoint that does not load. To save it, quantize the whole model with modules_to_not_convert.",
            stacklevel=2,
        )
    return model


def _cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    # Buffers such as rotary frequencies keep their precision, as they do under `from_pretrained`.
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    model.to(dtype)
    for module, originals in buffers:
        module._buffers.update({name: originals[name] for name in compat.non_persistent_buffers(module)})


def _attach_quantizer(model: PreTrainedModel, job: LoadJob) -> None:
    """What `from_pretrained` does for a quantizer."""
    if not hasattr(model, "hf_quantizer"):
        _own_config(model)
    quantizer = LowBitQuantizer(job.config, pre_quantized=False)
    vars(model).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=QUANT_METHOD)
    modules.adapt_to_packed_layers(model)
    quantizer.end_job(job.finish(model))
