"""The dtype that activations and float layers get."""

from typing import Any, NamedTuple

import torch

from hf_lowbit import backends
from hf_lowbit.backends import Backend
from hf_lowbit.backends.gpus import parse_capability
from hf_lowbit.config import LowBitConfig
from hf_lowbit.planning.machine.hardware import Hardware, gpus_used, this_machine
from hf_lowbit.planning.recipe.families import Family, family_of

FLOAT16_FROM, BFLOAT16_FROM = 6.0, 8.0
UNDECIDED = torch.complex32
"""Stands in a model's config while `dtype="auto"` is resolved from it. No user asks for this dtype."""


class Precision(NamedTuple):
    dtype: torch.dtype
    reason: str


ON_CPU = Precision(torch.float32, "on a CPU, 16 bits lose accuracy and gain little speed")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _for_gpu(family: Family | None, capability: float, for_backend: Backend | None = None) -> Precision:
    if capability < FLOAT16_FROM:
        return Precision(torch.float32, f"compute capability {capability} has no fast 16-bit arithmetic")
    if family is not None and family.overflows_float16:
        if capability < BFLOAT16_FROM:
            return Precision(torch.float32, f"{family.name} overflows float16, and this GPU has no bfloat16")
        return Precision(torch.bfloat16, f"{family.name} overflows float16")
    if capability < BFLOAT16_FROM:
        return Precision(torch.float16, f"compute capability {capability} has no bfloat16")
    if family is not None and family.prefers_float16:
        return Precision(torch.float16, f"{family.name} prefers it")
    if for_backend is not None and for_backend.only_dtype is not None:
        return Precision(for_backend.only_dtype, f"{for_backend.title} takes no other")
    return Precision(torch.bfloat16, f"compute capability {capability} has it, with float32's range")


def pick_precision(name_or_config: Any, compute_capability: Any) -> torch.dtype:
    """The dtype for a model on a GPU of this compute capability or, for `None`, on a CPU.

    A config or a local folder is judged by its architecture, and any other name by the family that it mentions.
    """
    family = family_of(name_or_config)
    if compute_capability is None:
        return ON_CPU.dtype
    return _for_gpu(family, parse_capability(compute_capability)).dtype


def expected_backend(config: LowBitConfig, hardware: Hardware) -> Backend | None:
    """The back end of the linear layers on these GPUs, given the dtype that it wants. `None` if that is unknown."""
    if config.backend != "auto":
        return backends.named(config.backend)
    if hardware.described or not isinstance(config.bits, int) or not hardware.gpus:
        return None
    return backends.first_for(hardware.gpus, config.bits)


def choose_precision(model_config: Any, config: LowBitConfig, hardware: Hardware) -> Precision:
    """For a model that runs on the hardware's GPUs, or on its CPU if it has none."""
    if isinstance(config.compute_dtype, torch.dtype):
        return Precision(config.compute_dtype, "set by compute_dtype")
    if not hardware.gpus:
        return ON_CPU
    oldest = min(gpu.compute_capability for gpu in hardware.gpus)
    return _for_gpu(family_of(model_config), oldest, expected_backend(config, hardware))


def automatic_dtype(model_config: Any, config: LowBitConfig, device_map: Any) -> torch.dtype:
    """What `compute_dtype` means for this model, loaded with this `device_map` on this machine."""
    return choose_precision(model_config, config, this_machine(gpus_used(device_map))).dtype


def wider_than_float16(hardware: Hardware) -> torch.dtype:
    if not hardware.gpus:
        return ON_CPU.dtype
    return torch.bfloat16 if all(gpu.compute_capability >= BFLOAT16_FROM for gpu in hardware.gpus) else torch.float32
