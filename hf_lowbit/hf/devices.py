"""Readies the back ends of a packed model, and says which one each layer has."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_lowbit.backends import choose, is_repacked
from hf_lowbit.backends.gpu.system import BITBLAS_BITS
from hf_lowbit.backends.gpu.triton_backend import TritonBackend
from hf_lowbit.backends.selection import BITBLAS, TRITON
from hf_lowbit.nn import LowBitLinear, PackedModule
from hf_lowbit.planning.config import LowBitConfig


class Service(NamedTuple):
    backend: str
    reason: str
    dispatch: str | None = None
    """On a GPU, which kernel takes how many rows."""


def execution_device(module: PackedModule, name: str) -> torch.device:
    """Where the weight is when it is multiplied, which for an offloaded one is not where it is now."""
    hook: Any = getattr(module, "_hf_hook", None)
    for one in getattr(hook, "hooks", [hook]):
        if getattr(one, "offload", False) and one.execution_device is not None:
            return torch.device(one.execution_device)
    return module.packed(name).data.device


def _why_not_repacked(module: PackedModule) -> str | None:
    """Why BitBLAS is not for this module, whatever the machine and the width."""
    if not isinstance(module, LowBitLinear):
        return "it takes only linear layers"
    if module.tied:
        return "the weight is tied"
    if module.is_offloaded or module.is_sharded:
        return "the weight is offloaded or sharded"
    return None


def _is_for_bitblas(module: PackedModule) -> bool:
    if not module.may_repack:
        return False
    scheme, data, _ = module.packed()
    return choose(scheme, data.device, module.float_dtype(), module.run_options.backend).backend is BITBLAS


def prepare_backends(model: nn.Module, config: LowBitConfig) -> None:
    """Chooses, builds and checks each layer's back end, so that a failure comes now and not at the first call."""
    packed = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    by_name = config.backend == BITBLAS.name
    for module in packed.values():
        module.run_options, module.may_repack = config.run_options, _why_not_repacked(module) is None
        # The head has a width of its own, and no setting would let BitBLAS take the others.
        is_wide_head = module is head and module.slots["weight"].scheme.bits not in BITBLAS_BITS
        if by_name and (is_wide_head or not module.may_repack):
            module.run_options = config.run_options._replace(backend=TRITON.name)
    # Linear layers first: their refusal is the one that names what was asked for.
    for name, module in sorted(packed.items(), key=lambda item: item[1].run_options != config.run_options):
        for weight, slot in module.slots.items():
            if (device := execution_device(module, weight)).type != "meta":
                try:
                    choose(slot.scheme, device, module.float_dtype(weight), module.run_options.backend)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
    for_bitblas = {name: module for name, module in packed.items() if _is_for_bitblas(module)}
    if by_name and not for_bitblas:
        raise ValueError("backend='bitblas' has no layer to run: it takes linear layers that are whole on one GPU")
    BITBLAS.build(((m.packed().scheme, m.packed().data.device) for m in for_bitblas.values()), retry=by_name)
    for name, module in packed.items():
        module.settle()
        if by_name and name in for_bitblas and not module.is_repacked:
            raise ValueError(f"backend='bitblas' cannot run {name}: its weights are too large for float16 products")


def service_of(module: PackedModule, name: str, requested: str) -> Service:
    """The back end that runs a weight now. `requested` is what the model's config asked for."""
    weight, dtype, device = module.packed(name), module.float_dtype(name), execution_device(module, name)
    try:
        backend, reason = choose(weight.scheme, device, dtype, module.run_options.backend)
    except ValueError as error:
        return Service("none", str(error))
    if (backend is BITBLAS and not is_repacked(weight)) or (backend is TRITON and requested == BITBLAS.name):
        refusal = _why_not_repacked(module) or BITBLAS.refusal(weight.scheme, device, dtype)
        backend, reason = TRITON, f"not bitblas: {refusal or 'the weights are too large, or unmoved since unpickling'}"
    if not isinstance(backend, TritonBackend) or (isinstance(module, nn.Embedding) and not module.tied):
        return Service(backend.name, reason)
    return Service(backend.name, reason, str(backend.dispatch(weight.matrices()[0], device, dtype)))
