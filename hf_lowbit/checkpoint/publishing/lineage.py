"""Whether a packed model's weights are still those of the model that it came from, as a card and advice must know."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_lowbit.checkpoint.importing.readers.folders import weight_files
from hf_lowbit.compat import get_model_conversion_mapping
from hf_lowbit.config import COMPUTE_DTYPES
from hf_lowbit.methods.calibration.source import CheckpointWeights, FloatWeights
from hf_lowbit.nn.modules import packed_schemes
from hf_lowbit.nn.weights import find_weights

TUNED = "lowbit_tuned"
"""The attribute of a model's config that says whether more than rounding has changed its weights. It is absent where
that is not known, and lies outside `quantization_config`, where earlier releases would refuse it."""
SAMPLES = "_lowbit_samples"
"""The attribute of a model that holds a part of each float parameter, and `None` for each packed weight."""


def is_tuned(model_config: object) -> bool | None:
    return value if isinstance(value := getattr(model_config, TUNED, None), bool) else None


def is_cast_of(tensor: Tensor, original: Tensor) -> bool:
    """A model may have passed through any compute dtype on its way."""
    tensor = tensor.detach().cpu()
    dtypes = dict.fromkeys((tensor.dtype, *COMPUTE_DTYPES.values()))
    return any(torch.equal(tensor, original.to(dtype).to(tensor.dtype)) for dtype in dtypes)


def stored_weights(model: PreTrainedModel, name: str, revision: str | None, *, download: bool) -> FloatWeights:
    """Those of a folder or a Hub id, by this model's names. Raises `OSError` if it has no safetensors at hand."""
    files = weight_files(name, {"revision": revision, "local_files_only": not download}).values()
    if None in files:
        raise OSError(f"the safetensors files of {name} are not at hand")
    ties = dict(model.all_tied_weights_keys)
    read = CheckpointWeights(model, (), [*map(str, files)], get_model_conversion_mapping(model))

    def with_ties(names: Sequence[str]) -> Tensor | None:
        return read([*names, *(other for pair in ties.items() if {*pair} & {*names} for other in pair)])

    return with_ties


def _float_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Those whose values this process holds whole."""
    return {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.numel() and not parameter.is_meta
        if type(parameter.data) is Tensor
    }


def _sample(tensor: Tensor) -> Tensor:
    """A value of every row, so that a change to one token shows."""
    return tensor[..., -1] if tensor.ndim > 1 else tensor


def _differs_from_samples(model: PreTrainedModel, samples: dict[str, Tensor | None]) -> bool:
    floats, weights = _float_parameters(model), find_weights(model)
    return any(
        not (name in weights and weights[name].is_packed)
        if sample is None
        else name in floats and not is_cast_of(_sample(floats[name]), sample)
        for name, sample in samples.items()
    )


def _differs_from_files(model: PreTrainedModel) -> bool | None:
    if not (name := str(model.config.name_or_path)):
        return None
    try:
        read, is_known = stored_weights(model, name, None, download=False), True
        for key, tensor in _float_parameters(model).items():
            if (original := read([key])) is None:
                is_known = False
            elif not is_cast_of(tensor, original):
                return True
    except (OSError, ValueError, KeyError):
        return None
    return False if is_known else None


def mark(model: PreTrainedModel, tuned: bool | None) -> None:
    vars(model.config).pop(TUNED, None)
    if tuned is not None:
        setattr(model.config, TUNED, tuned)


def remember(model: PreTrainedModel) -> None:
    """Called once a model is packed or loaded."""
    samples = {name: _sample(tensor).to("cpu", copy=True) for name, tensor in _float_parameters(model).items()}
    setattr(model, SAMPLES, samples | dict.fromkeys(packed_schemes(model)))


def review(model: PreTrainedModel) -> None:
    """Called before a model in memory is packed or saved."""
    if (samples := getattr(model, SAMPLES, None)) is None:
        # A pickle of an earlier release is packed and has no samples.
        has_changed = None if packed_schemes(model) else _differs_from_files(model)
        mark(model, has_changed)
    elif has_changed := _differs_from_samples(model, samples):
        mark(model, True)
    if has_changed:
        model.name_or_path = ""  # PEFT would give that as the base of the next adapter


def note_saved(model: PreTrainedModel, folder: Path) -> None:
    """A tuned model is now to be found here, and nowhere else."""
    if is_tuned(model.config) and not model.name_or_path:
        model.name_or_path = str(folder)


def forget(model: PreTrainedModel) -> None:
    """Called when the model is dequantized."""
    mark(model, None)
    vars(model).pop(SAMPLES, None)
