"""`quantize`: packs a model that is already loaded."""

from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging

from hf_lowbit.hf import modules
from hf_lowbit.hf.calibration import Calibration, prepare_calibration
from hf_lowbit.hf.calibration.layers import Layers
from hf_lowbit.hf.devices import prepare_backends
from hf_lowbit.hf.loading import refuse_non_finite
from hf_lowbit.hf.quantizer import LowBitQuantizer
from hf_lowbit.methods.data_free import largest_magnitude
from hf_lowbit.planning.config import QUANT_METHOD, LowBitConfig
from hf_lowbit.planning.fitting import fit
from hf_lowbit.planning.layers import Assignment
from hf_lowbit.planning.record import Record

Model = TypeVar("Model", bound=nn.Module)


def _check(model: nn.Module, assignment: Assignment) -> None:
    """Whatever can fail does so here, while the model is still whole."""
    if not assignment.targets:
        state = "is already quantized" if modules.packed_schemes(model) else "has no layer that this config packs"
        raise ValueError(f"the model {state}")
    refuse_non_finite(model)
    for name, target in assignment.targets.items():
        tensor = modules.weight_named(model, name).tensor
        try:
            if tensor.is_meta:
                raise ValueError("it is offloaded or not loaded; pass the config to `from_pretrained` instead")
            largest_magnitude(tensor.detach(), target.scheme)
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from None


def quantize(model: Model, config: LowBitConfig | None = None) -> Model:
    """Packs the float layers of a model in place and returns it. It keeps its dtype unless `compute_dtype` is set."""
    if not isinstance(model, nn.Module) or not isinstance(config, LowBitConfig | None):
        raise TypeError(f"quantize takes a model and a LowBitConfig, not {type(model).__name__} and {config!r}")
    modules.refuse_adapters(model)
    config = (config or LowBitConfig()).replace(record=None)
    method = getattr(model, "quantization_method", QUANT_METHOD)
    if method != QUANT_METHOD:
        raise ValueError(f"the model is already quantized with {getattr(method, 'value', method)}")
    assignment = fit(model, config, None, loaded=True)
    _check(model, assignment)
    layers = None
    if (calibration := prepare_calibration(model, config, assignment)) is None:
        _pack(model, config, assignment)
    else:
        layers = _pack_and_calibrate(model, config, assignment, calibration)
    if isinstance(config.compute_dtype, torch.dtype):
        _cast_parameters(model, config.compute_dtype)
    if isinstance(model, PreTrainedModel):
        _attach_quantizer(model, config, layers)
    else:
        prepare_backends(model, config)
    return model


def _pack(model: nn.Module, config: LowBitConfig, assignment: Assignment) -> None:
    for name, target in logging.tqdm(assignment.targets.items(), desc="Quantizing"):
        weight = modules.weight_named(model, name)
        packed = modules.pack_tensor(weight, weight.tensor, target.scheme)
        modules.install_target(model, target, packed, config.run_options)


def _pack_and_calibrate(
    model: nn.Module, config: LowBitConfig, assignment: Assignment, calibration: Calibration
) -> Layers:
    """Holds on to the float weights until the end, so that a batch that fails leaves the model as it was."""
    floats = {name: modules.weight_named(model, name).tensor for t in assignment.targets.values() for name in t.names}
    try:
        _pack(model, config, assignment)
        return calibration.run(model, lambda target: floats[target.names[0]].detach())
    except BaseException:
        for name, parameter in floats.items():
            weight = modules.weight_named(model, name)
            setattr(weight.module, weight.attribute, parameter)
        raise


def _cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    # Buffers such as rotary frequencies keep their precision, as they do under `from_pretrained`.
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    model.to(dtype)
    for module, originals in buffers:
        module._buffers.update({name: originals[name] for name in module._non_persistent_buffers_set})


def _attach_quantizer(model: Any, config: LowBitConfig, layers: Layers | None) -> None:
    quantizer = LowBitQuantizer(config, pre_quantized=False)
    model.hf_quantizer, model.is_quantized, model.quantization_method = quantizer, True, QUANT_METHOD
    modules.keep_methods_truthful(model)
    if layers is not None:
        quantizer.notes = layers.notes
        quantizer.quantization_config.record = Record([], calibrated=bool(layers.calibrated))
    quantizer.adopt(model)
