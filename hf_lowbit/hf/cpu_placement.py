"""Keeps a packed model on the CPU where the machine's accelerator, such as a Mac's, has no kernels of ours."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_lowbit.nn import WeakMethod
from hf_lowbit.pickles import pickled_by_name
from hf_lowbit.planning.machine.hardware import gpu_count

ON_THE_CPU = {"": torch.device("cpu")}
"""`pipeline` moves any model that has no device map. The word "cpu" would make Transformers and PEFT see offloading."""


def _has_slower_accelerator() -> bool:
    return not gpu_count() and (torch.backends.mps.is_available() or torch.xpu.is_available())


def _map_if_on_the_cpu(model: PreTrainedModel) -> None:
    if vars(model).get("hf_device_map") == ON_THE_CPU:
        del model.hf_device_map
    if _has_slower_accelerator() and all(parameter.is_cpu for parameter in model.parameters()):
        vars(model).setdefault("hf_device_map", dict(ON_THE_CPU))


@pickled_by_name
def apply_and_map(model: PreTrainedModel, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
    """Every move comes through here, and the map must not outlast one."""
    type(model)._apply(model, fn, recurse)
    _map_if_on_the_cpu(model)
    return model


def pin_to_cpu(model: PreTrainedModel) -> None:
    if _has_slower_accelerator():
        vars(model)["_apply"] = WeakMethod(apply_and_map, model)
        _map_if_on_the_cpu(model)


def unpin_from_cpu(model: PreTrainedModel) -> None:
    """A float model gains from the accelerator."""
    if vars(model).pop("_apply", None) is not None and vars(model).get("hf_device_map") == ON_THE_CPU:
        del model.hf_device_map


def without_mps(max_memory: dict[int | str, int]) -> dict[int | str, int]:
    """For an automatic device map. accelerate lists all of a Mac's memory as its GPU's."""
    if "mps" not in max_memory:
        return max_memory
    return {"cpu": max_memory["mps"]} | {place: size for place, size in max_memory.items() if place != "mps"}
