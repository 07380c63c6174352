"""How much of this machine's memory a `device_map` gives a model."""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from hf_lowbit.planning.machine import hardware

USABLE_SHARE = 0.9
"""Of free memory, when we are the ones who choose. The rest is for fragmentation and the runtime."""
MAIN_MEMORY = "main memory"
SPLITTING_STYLES = ("colwise", "rowwise")


class Capacity(NamedTuple):
    """The device that the model fills first."""

    place: str
    free: int
    share: float = 1.0
    """Of the model's bytes that go there."""

    @property
    def is_gpu(self) -> bool:
        return self.place != MAIN_MEMORY

    @property
    def room(self) -> int:
        """The size of the largest model, with its cache, that leaves a margin."""
        return int(USABLE_SHARE * self.free / self.share)


def share_per_rank(model: nn.Module, sizes: Mapping[str, int], ranks: int) -> float:
    """Of the model's bytes, what each rank holds under tensor parallelism."""
    styles = getattr(model, "tp_plan", None) or {}
    split = 0
    for name, size in sizes.items():
        generic = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        style = str(styles.get(generic) or styles.get(generic.rpartition(".")[0]))
        split += size * any(word in style for word in SPLITTING_STYLES)
    return 1 - split * (1 - 1 / ranks) / max(sum(sizes.values()), 1)


def tensor_parallel_ranks(model: nn.Module) -> int:
    asked = getattr(getattr(model, "config", None), "distributed_config", None)
    if asked is None or not (distributed.is_available() and distributed.is_initialized()):
        return 1
    return getattr(asked, "tp_size", None) or distributed.get_world_size()


def largest_on_any_rank(model: nn.Module, value: float) -> float:
    """Ranks that hold one model between them must decide alike."""
    if tensor_parallel_ranks(model) == 1:
        return value
    values: list[Any] = [None] * distributed.get_world_size()
    with torch.device("cpu"):
        distributed.all_gather_object(values, value)
    return max(values)


def _place_of(name: str, device_map: Mapping[str, Any]) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name, "cpu")


def _pooled(max_memory: Mapping[Any, Any] | None) -> Capacity:
    """An automatic map fills the GPUs, and whatever goes past them is offloaded."""
    limits = {place: size for place, size in (max_memory or {}).items() if place != "disk" and size > 0}
    indices = [index for index in range(hardware.gpu_count()) if max_memory is None or index in limits]
    free: dict[Any, int] = {index: hardware.local_gpu(index).memory for index in indices}
    free = free or {"cpu": hardware.available_memory()}
    if max_memory is not None:
        # A limit is a user's own margin, so ours is not taken off it again.
        free = {place: min(size, int(limits.get(place, 0) / USABLE_SHARE)) for place, size in free.items()}
    return Capacity("the GPUs" if indices else MAIN_MEMORY, sum(free.values()))


def capacity_for(
    model: nn.Module, sizes: Mapping[str, int], device_map: Any, max_memory: Mapping[Any, Any] | None = None
) -> Capacity | None:
    """`None` where the whole model goes to the disk, or to devices whose memory is unknown."""
    if isinstance(device_map, str):
        return _pooled(max_memory)
    held: collections.Counter[Any] = collections.Counter()
    for name, size in sizes.items():
        held[hardware.device_named(_place_of(name, device_map or {}))] += size
    total, found = sum(held.values()), []
    for device, size in held.items():
        if device is not None and device.type == "cpu" and size:
            found.append(Capacity(MAIN_MEMORY, hardware.available_memory(), size / total))
        elif device is not None and device.type == "cuda" and size:
            share = size / total * share_per_rank(model, sizes, tensor_parallel_ranks(model))
            found.append(Capacity(str(device), hardware.local_gpu(device.index or 0).memory, share))
    tightest = min(found, key=lambda capacity: capacity.room, default=None)
    return tightest and tightest._replace(free=int(-largest_on_any_rank(model, -tightest.free)))
