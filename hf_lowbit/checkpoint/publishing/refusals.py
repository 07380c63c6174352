"""Saves that Transformers would carry out, and that would lose weights or write ones that do not load."""

import functools
import gc
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.checkpoint import notice
from hf_lowbit.checkpoint.publishing import contents, lineage, occupants
from hf_lowbit.config import LowBitConfig
from hf_lowbit.nn import PackedModule, WeakMethod
from hf_lowbit.pickles import pickled_by_name

SAVING_METHODS = ("save_pretrained", "push_to_hub")
LOADER_OF = dict.fromkeys(SAVING_METHODS, "from_pretrained") | {"save": "load"}
"""Methods that write files, each with the class method that builds a float model and reads them into it."""
INCIDENTAL_FIELDS = ("transformers_version", "dtype", "use_cache", lineage.TUNED)
"""Of config.json: they have no say in which weights it describes."""


def _saves_packed(module: nn.Module) -> bool:
    """Whether its `save_pretrained` writes down how its layers are packed."""
    quantizer = vars(module).get("hf_quantizer")
    return isinstance(getattr(quantizer, "quantization_config", None), LowBitConfig)


def _holds_undescribed(module: nn.Module) -> bool:
    """Whether it has a packed layer that its own save would not describe."""
    if isinstance(module, PreTrainedModel):  # which writes even the models inside it as bare tensors
        return not _saves_packed(module) and any(isinstance(part, PackedModule) for part in module.modules())
    return isinstance(module, PackedModule) or any(map(_holds_undescribed, module.children()))


def _saving_methods(module: nn.Module) -> list[str]:
    kind = type(module)
    return [
        method
        for method, loader in LOADER_OF.items()
        if hasattr(kind, method) and isinstance(inspect.getattr_static(kind, loader, None), classmethod | staticmethod)
    ]


def _refuse_container(container: nn.Module) -> NoReturn:
    raise ValueError(
        f"cannot save this {type(container).__name__}: it holds layers packed by hf_lowbit, and its files would not "
        "say so, so it would reload with random weights. For a Transformers model, quantize the whole model (with "
        "modules_to_not_convert for the rest), or save the packed model inside it. Any other can be kept with "
        "`torch.save(model)`."
    )


@pickled_by_name
def _refuse_part(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"cannot save `{name}` apart from the packed model that it is in. Save the whole model, which also loads "
        "under another head, or call `dequantize()` on it first."
    )


@pickled_by_name
def _save_if_described(method: str, container: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _holds_undescribed(container) and not (isinstance(container, PreTrainedModel) and compat.has_adapter(container)):
        _refuse_container(container)
    return getattr(type(container), method)(container, *args, **kwargs)


def _running_saver(frame: FrameType | None) -> nn.Module | None:
    """The module whose saving method is the innermost of the calls in progress."""
    while frame is not None:
        code = frame.f_code
        if code.co_name in LOADER_OF and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, nn.Module) and code.co_name in _saving_methods(owner):
                return owner
        frame = frame.f_back
    return None


def _saves_only_adapters(saver: nn.Module) -> bool:
    return compat.peft_saves_adapter() or (isinstance(saver, PreTrainedModel) and compat.has_adapter(saver))


@pickled_by_name
def _refuse_foreign_saver(layer: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Runs before a packed layer's `state_dict`, for a model that took the layer in after it was packed.

    A module is not told of a new parent, and `state_dict` has many harmless callers, so only the call stack tells.
    """
    saver = _running_saver(inspect.currentframe()) if isinstance(layer, PackedModule) else None
    if saver is not None and not _saves_packed(saver) and not _saves_only_adapters(saver) and layer in saver.modules():
        _refuse_container(saver)


def _models_around(part: nn.Module) -> list[nn.Module]:
    """A module does not know its parents, so they are looked for among all that are alive."""
    if isinstance(part, PreTrainedModel) and part.base_model is not part:
        return []  # one with a head is seldom a part, and the search takes tens of milliseconds
    models = (found for found in gc.get_objects() if issubclass(type(found), PreTrainedModel))
    return [model for model in models if model is not part and "_modules" in vars(model) and part in model.modules()]


def _guard_container(container: nn.Module) -> None:
    methods = _saving_methods(container)
    for method in methods if methods and _holds_undescribed(container) else ():
        setattr(container, method, WeakMethod(functools.partial(_save_if_described, method), container))


def guard_saving(model: nn.Module) -> None:
    """Makes every module in or around this one refuse a save that would not say how its layers are packed."""
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            compat.remove_state_dict_pre_hook(module, _refuse_foreign_saver)
            module.register_state_dict_pre_hook(_refuse_foreign_saver)
        if not _saves_packed(model):
            _guard_container(module)
        elif (methods := _saving_methods(module)) and _holds_undescribed(module):
            vars(module).update(dict.fromkeys(methods, functools.partial(_refuse_part, name)))
    # The hook stops a save only once its config is written, and not at all if it was handed a `state_dict`.
    for outer in _models_around(model):
        _guard_container(outer)


def release_saving(model: nn.Module) -> None:
    """For a model that is float again."""
    for module in model.modules():
        compat.remove_state_dict_pre_hook(module, _refuse_foreign_saver)
        for method in () if _saves_packed(module) else _saving_methods(module):
            vars(module).pop(method, None)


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


def _essence(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essence(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in INCIDENTAL_FIELDS and (key, value) != (notice.POINTER, notice.INDEX)
    }


def refuse_other_config(
    where: object, present: Iterable[str], old: dict[str, Any], new: dict[str, Any], variant: str | None
) -> None:
    """All variants in a folder or a repository share one config.json, which says how each layer is stored."""
    others, old, new = contents.other_weight_files(present, variant), _essence(old), _essence(new)
    if others and old != new:
        field = min(key for key in old | new if old.get(key, ...) != new.get(key, ...))
        what = f"the variant {variant!r}" if variant else "this model"
        raise ValueError(
            f"cannot save {what} to {where}: its config.json would no longer describe {others[0]}, as `{field}` "
            "differs. Save it elsewhere."
        )


def shared_config(old: dict[str, Any], new: dict[str, Any]) -> str:
    """config.json for several variants. It says whether they are tuned only if that is the same for all."""
    is_common = old.get(lineage.TUNED) == new.get(lineage.TUNED)
    return notice.config_text({key: value for key, value in new.items() if is_common or key != lineage.TUNED}, None)


def check_save(model: PreTrainedModel, folder: Path, options: dict[str, Any]) -> None:
    """Called before anything is written."""
    if folder.is_file():
        raise NotADirectoryError(f"cannot save to {folder}: it is a file")
    if options.get("distributed_checkpoint"):
        raise ValueError(
            "cannot save a packed model with distributed_checkpoint=True: those files would not say how its layers are "
            "packed. Save without it."
        )
    if compat.has_adapter(model):
        return
    if folder.resolve() in model.hf_quantizer.offload_folders:
        raise ValueError(f"cannot save to {folder}: layers offloaded to disk are read from it. Save to another folder.")
    occupants.refuse_adapter(folder)
    occupants.refuse_foreign_weights(folder)
    if options.get("state_dict") is not None:
        _refuse_other_state(model, options["state_dict"])
