"""`quantize`: packs a model that is already loaded."""

import copy
import dataclasses
import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from hf_lowbit.checkpoint.publishing import lineage
from hf_lowbit.checkpoint.publishing.save_guards import guard_saving
from hf_lowbit.config import DEFAULT_BITS, QUANT_METHOD, LowBitConfig
from hf_lowbit.formats.headers import QUANTIZED_SUFFIXES
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.hf.casting import Cast, transformers_models
from hf_lowbit.hf.forking import stop_threads_before_forks
from hf_lowbit.hf.job import LoadJob
from hf_lowbit.hf.loading import refuse_non_finite
from hf_lowbit.hf.peft_hooks import add_state_dict_hook
from hf_lowbit.hf.quantizer import LowBitQuantizer
from hf_lowbit.hf.rollback import restored_on_error
from hf_lowbit.methods.calibration.source import FloatWeights
from hf_lowbit.methods.data_free import largest_magnitude
from hf_lowbit.methods.packing import install_target, pack_tensor, weight_named
from hf_lowbit.methods.targets import Assignment
from hf_lowbit.nn import modules
from hf_lowbit.nn.devices import choose_backends, prepare_backends
from hf_lowbit.nn.weights import find_weights
from hf_lowbit.planning.capacity import capacity_for
from hf_lowbit.planning.fitting import assignment_for, fit
from hf_lowbit.planning.machine.hardware import gpus_used, this_machine
from hf_lowbit.planning.peak import WORKING_BYTES
from hf_lowbit.planning.recipe import skeleton
from hf_lowbit.planning.recipe.allocation import allocate
from hf_lowbit.planning.recipe.assignment import assign, assign_recorded, matches, with_schemes
from hf_lowbit.planning.recipe.default_mix import is_mixed
from hf_lowbit.text.sizes import parse_size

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


def _earlier_config(model: nn.Module) -> LowBitConfig | None:
    """Of a model that is still partly packed, or of the only model in it: one of several speaks for no other."""
    match [getattr(part, "hf_quantizer", None) for _, part in transformers_models(model)]:
        case [LowBitQuantizer() as quantizer]:
            return quantizer.quantization_config
    return None


def _continuing(model: nn.Module, config: LowBitConfig | None) -> LowBitConfig:
    """Packing a partly packed model again keeps the settings that the caller leaves open."""
    if (earlier := _earlier_config(model)) is None:
        return (config or LowBitConfig()).as_request()
    if config is None:
        # The commonest group size may be a table code's, which is far too large for a grid.
        group_size = "auto" if earlier.record and not earlier.record.is_uniform else earlier.group_size
        return earlier.replace(record=None, max_size=None, compute_dtype="auto", group_size=group_size)
    return config.as_request().replace(**_run_settings(config, earlier))


def _run_settings(config: LowBitConfig, earlier: LowBitConfig) -> dict[str, Any]:
    left_open = [field for field in ("backend", "int8_activations", "kv_bits") if getattr(config, field) == "auto"]
    return config.run_settings | {field: getattr(earlier, field) for field in left_open}


def _recorded_schemes(model: nn.Module) -> dict[str, Scheme]:
    return {
        f"{path}.{name}".lstrip("."): target.scheme
        for path, part in transformers_models(model)
        if (earlier := _earlier_config(part)) is not None and earlier.record is not None
        for name, target in assign_recorded(part, earlier, same_architecture=False).targets.items()
    }


def _whole_mix(model: Any, config: LowBitConfig) -> dict[str, Scheme]:
    """What loading gave each layer. A mix of the float layers alone would differ, and so round them a second time."""
    twin = skeleton.build(model.config, model.dtype, architecture=type(model))
    hardware = this_machine(gpus_used({name: parameter.device for name, parameter in model.named_parameters()}))
    mix = assignment_for(twin, config.replace(record=None), hardware, warn=False)
    return {name: target.scheme for name, target in mix.targets.items()}


def _with_earlier_schemes(model: nn.Module, assignment: Assignment) -> Assignment:
    """Each layer that was packed when the model was loaded, as it was then."""
    targets, recorded, earlier = assignment.targets, _recorded_schemes(model), _earlier_config(model)
    if any(scheme.rules.is_imported for name, scheme in recorded.items() if name in targets):
        warnings.warn(
            "Layers that held another tool's codes are rounded anew, so the two errors add up. To "
            "avoid that, give them more bits, or merge the adapter into the float model with "
            "`hf-lowbit quantize ADAPTER OUT`.",
            stacklevel=3,
        )
    if earlier is not None and is_mixed(model, earlier) and targets.keys() - recorded.keys():
        recorded = _whole_mix(model, earlier) | recorded
    assignment = with_schemes(assignment, recorded)
    if earlier is None or earlier.max_size is None or not targets.keys() - recorded.keys():
        return assignment
    # A model that was saved with float layers no longer lists their widths, so they share what its size leaves.
    return allocate(model, earlier.replace(group_size="auto"), assignment, parse_size(earlier.max_size))


def _parts_packed_anew(model: nn.Module, assignment: Assignment) -> list[PreTrainedModel]:
    changed = {weight_named(model, name).module for target in assignment.targets.values() for name in target.names}
    return [part for _, part in transformers_models(model) if not changed.isdisjoint(part.modules())]


def _refuse_lost_calibration(parts: list[PreTrainedModel]) -> None:
    """For a call that has no config, and so asks for the model as it was."""
    if any(getattr(getattr(_earlier_config(part), "record", None), "calibrated", False) for part in parts):
        raise ValueError(
            "this model was calibrated, and packing its float layers without that can cost more than a fine-tune "
            "gained. Pass a LowBitConfig with `calibration`, or one with more `bits` to do without."
        )


def _labels(part: PreTrainedModel, config: LowBitConfig) -> LowBitConfig:
    """The config, less whatever would be untrue of the part's layers that are packed already."""
    held = {name: weight for name, weight in find_weights(part).items() if weight.is_packed}
    if not held:
        return config

    def is_true(pattern: str) -> bool:
        return not any(matches(name, pattern) for name in held)

    tables = {weight.packed.scheme.bits for weight in held.values() if isinstance(weight.module, nn.Embedding)}
    return config.replace(
        bits="auto",  # the record then takes the commonest
        group_size="auto",
        embedding_bits=max(tables) if tables else config.embedding_bits,
        modules_to_not_convert=list(filter(is_true, config.modules_to_not_convert or ())) or None,
        overrides={key: value for key, value in (config.overrides or {}).items() if is_true(key)} or None,
        codebook="auto",
    )


def _leave_other_quantizer(model: nn.Module) -> None:
    """Transformers keeps another quantizer's marks on a model that it has expanded to float."""
    method = getattr(model, "quantization_method", QUANT_METHOD)
    if method == QUANT_METHOD:
        return
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_floating_point() and tensor.itemsize > 1
        if name.endswith(QUANTIZED_SUFFIXES) and not is_plain:
            raise ValueError(
                f"the model is already quantized with {getattr(method, 'value', method)}: {name} is not a float "
                "weight. Open its checkpoint with `hf_lowbit.load`, or start from the float model."
            )
    for key in ("hf_quantizer", "quantization_method", "is_quantized"):
        vars(model).pop(key, None)
    for module in model.modules():
        # compressed-tensors leaves its scales beside each expanded weight, and a `forward` that rounds to them.
        if (scheme := vars(module).pop("quantization_scheme", None)) is not None:
            if scheme.input_activations or scheme.output_activations:
                warnings.warn("The model's activations are no longer quantized as its checkpoint asks.", stacklevel=3)
            for key in ("forward", "quantization_status"):
                vars(module).pop(key, None)
            for key in [
                key for key in module._parameters if key.endswith(("_scale", "_zero_point", "_shape", "_g_idx"))
            ]:
                del module._parameters[key]


def _own_config(model: nn.Module) -> None:
    """Models made from one config object share it, and only this one is about to be marked as packed."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)


def _has_room_for_both(model: nn.Module, assignment: Assignment) -> bool:
    """Whether the packed weights fit beside the float ones."""
    sizes = {name: target.scheme.nbytes for name, target in assignment.targets.items()}
    capacity = capacity_for(model, sizes, {name: weight_named(model, name).tensor.device for name in sizes})
    return capacity is None or sum(sizes.values()) + WORKING_BYTES <= capacity.room


def _pack(model: nn.Module, assignment: Assignment, config: LowBitConfig) -> None:
    dtype = config.compute_dtype if isinstance(config.compute_dtype, torch.dtype) else None
    for name, target in logging.tqdm(assignment.targets.items(), desc="Quantizing"):
        weight = weight_named(model, name)
        packed = pack_tensor(weight, weight.tensor, target.scheme, dtype)
        with restored_on_error(weight_named(model, other).module for other in target.names):
            install_target(model, target, packed, config.run_options)


def _float_weights(model: nn.Module, assignment: Assignment) -> FloatWeights:
    held = {name: weight_named(model, name).tensor.detach() for t in assignment.targets.values() for name in t.names}
    return lambda names: held[names[0]]


def quantize(model: Model, config: LowBitConfig | None = None) -> Model:
    """Packs the float layers of a model in place and returns it. It keeps its dtype unless `compute_dtype` is set.

    After an error or Ctrl-C the model is as it was. Only if memory is too short to keep the float weights until the
    end do the layers that were packed by then stay so, in a model that runs and saves.
    """
    if not isinstance(model, nn.Module) or not isinstance(config, LowBitConfig | None):
        raise TypeError(f"quantize takes a model and a LowBitConfig, not {type(model).__name__} and {config!r}")
    modules.refuse_adapters(model)
    is_as_before, config = config is None, _continuing(model, config)
    keeps_labels = is_as_before and _earlier_config(model) is not None
    job = LoadJob(config)
    with restored_on_error(model.modules()):
        _leave_other_quantizer(model)
        for _, part in transformers_models(model):
            if not hasattr(part, "hf_quantizer"):
                _own_config(part)
            lineage.review(part)
        cast = Cast(model, config.compute_dtype)
        # The others first, since a size budget counts their bytes. A cast before packing would round twice.
        targets = assign(model, config, DEFAULT_BITS, loaded=True, warn=False).targets.values()
        cast.apply(spared={name for target in targets for name in target.names})
        assignment = fit(model, config, None, loaded=True)
        assignment = _with_earlier_schemes(model, assignment) if is_as_before else assignment
        _check(model, assignment)
        parts = _parts_packed_anew(model, assignment)
        if is_as_before and config.calibration is None:
            _refuse_lost_calibration(parts)
        labels = {part: config if keeps_labels else _labels(part, config) for part in parts}
        job.accept(model, assignment)
        if job.calibration is not None or _has_room_for_both(model, assignment):
            source = _float_weights(model, assignment)
            _pack(model, assignment, config)
            cast.apply()
            if job.calibration is not None:
                choose_backends(model, config)
                job.calibrated = job.calibration.run(model, source)
            _finish(model, job, labels)
            return model
    try:
        _pack(model, assignment, config)
    except BaseException as error:
        error.add_note("Memory was too short to undo this, so the model is partly packed. `quantize` packs the rest.")
        raise
    finally:
        cast.apply()
        _finish(model, job, labels)
    return model


def _finish(model: nn.Module, job: LoadJob, labels: dict[PreTrainedModel, LowBitConfig]) -> None:
    """What `from_pretrained` does for a quantizer, so that each Transformers model in this one saves as packed."""
    try:
        if not isinstance(model, PreTrainedModel):
            prepare_backends(model, job.config)
            stop_threads_before_forks()
            add_state_dict_hook(model)
        for _, part in transformers_models(model):
            if part not in labels and (earlier := _earlier_config(part)) is not None:
                config = earlier.replace(**_run_settings(job.config, earlier))
                part.hf_quantizer.quantization_config = LoadJob(config, pre_quantized=True).finish(part).config
            elif modules.packed_schemes(part):
                config = labels.get(part) or _labels(part, job.config)
                quantizer = LowBitQuantizer(config, pre_quantized=False)
                vars(part).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=QUANT_METHOD)
                modules.adapt_to_packed_layers(part)
                quantizer.end_job(dataclasses.replace(job, config=config).finish(part))
    finally:
        guard_saving(model)
