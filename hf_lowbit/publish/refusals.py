"""Saves that Transformers would carry out, and that would lose weights or write ones that do not load."""

import functools
import json
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from hf_lowbit.nn import PackedModule
from hf_lowbit.pickles import pickled_by_name
from hf_lowbit.publish import contents

SAVING_METHODS = ("save_pretrained", "push_to_hub")


def _parts(model: PreTrainedModel) -> list[tuple[str, PreTrainedModel]]:
    """The models inside this one, such as its body or a vision tower, that have no quantizer to save them."""
    return [
        (name, module)
        for name, module in model.named_modules()
        if name and isinstance(module, PreTrainedModel) and not hasattr(module, "hf_quantizer")
    ]


@pickled_by_name
def _refuse_part(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"cannot save `{name}` apart from the packed model that it is in. Save the whole model, which also loads "
        "under another head, or call `dequantize()` on it first."
    )


def guard_parts(model: PreTrainedModel) -> None:
    for name, part in _parts(model):
        if any(isinstance(module, PackedModule) for module in part.modules()):
            vars(part).update(dict.fromkeys(SAVING_METHODS, functools.partial(_refuse_part, name)))


def release_parts(model: PreTrainedModel) -> None:
    for _, part in _parts(model):
        for method in SAVING_METHODS:
            vars(part).pop(method, None)


def _are_equal(given: torch.Tensor, own: torch.Tensor) -> bool:
    if given.is_meta or own.is_meta:
        return given.is_meta and own.is_meta
    return torch.equal(given.to(own.device), own)


def _refuse_other_state(model: PreTrainedModel, given: dict[str, torch.Tensor]) -> None:
    """Transformers saves a quantized model's own tensors, whatever `state_dict` it is handed."""
    own = model.state_dict()
    differing = (given.keys() ^ own.keys()) or {key for key in own if not _are_equal(given[key], own[key])}
    if differing:
        raise ValueError(
            f"a packed model saves only its own tensors, and state_dict differs from them in {min(differing)}. "
            "Load it into the model first."
        )


def _refuse_other_config(model: PreTrainedModel, folder: Path, variant: str) -> None:
    """All variants in a folder share one config.json, which says how each layer is stored."""
    weights = (path.name for pattern in ("model*.safetensors", "pytorch_model*.bin") for path in folder.glob(pattern))
    others = sorted(name for name in weights if not contents.is_weight_file(name, variant))
    if not others:
        return
    model.hf_quantizer.get_state_dict_and_metadata(model)  # brings the config up to date
    if contents.quantization_settings(folder) != json.loads(model.config.to_json_string())["quantization_config"]:
        raise ValueError(
            f"cannot save the variant {variant!r} to {folder}: its config.json would no longer describe {others[0]}, "
            "which is stored in another way. Save to another folder."
        )


def check_save(model: PreTrainedModel, folder: Path, options: dict[str, Any]) -> None:
    """Called before anything is written."""
    if folder.is_file():
        raise NotADirectoryError(f"cannot save to {folder}: it is a file")
    if folder.resolve() in model.hf_quantizer.offload_folders:
        raise ValueError(f"cannot save to {folder}: layers offloaded to disk are read from it. Save to another folder.")
    if options.get("state_dict") is not None:
        _refuse_other_state(model, options["state_dict"])
    if options.get("variant"):
        _refuse_other_config(model, folder, options["variant"])
