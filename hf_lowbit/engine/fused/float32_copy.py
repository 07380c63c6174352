"""A passing copy of a layer that computes in float32 throughout, on the layer's own packed weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit import compat
from hf_lowbit.engine.fused.program import Program
from hf_lowbit.nn import PackedModule


def _widened(tensor: Tensor | None) -> Tensor | None:
    return tensor.detach().float() if tensor is not None and tensor.is_floating_point() else tensor


def _run_narrow(module: nn.Module, dtype: torch.dtype, inputs: Tensor) -> Any:
    return compat.tree_map_only(Tensor, _widened, module.forward(inputs.to(dtype)))


def float32_copy(layer: nn.Module, program: Program, dtype: torch.dtype) -> Any:
    """The layer itself is left alone, since other threads may be running it.

    The parts that the program leaves to their own code stay in `dtype`: they can be large, and need no proof.
    """
    delegated = {step.module() for _, step in program.delegates if not step.takes_cache}

    def copy_of(module: nn.Module) -> nn.Module:
        copied = object.__new__(type(module))
        vars(copied).update(vars(module))
        if module in delegated:
            vars(copied)["forward"] = functools.partial(_run_narrow, module, dtype)
            return copied
        vars(copied).update(
            _parameters={name: _widened(tensor) for name, tensor in {**module._parameters}.items()},
            _buffers={name: _widened(tensor) for name, tensor in module._buffers.items()},
            _modules={name: None if part is None else copy_of(part) for name, part in module._modules.items()},
        )
        if isinstance(module, PackedModule):
            slots = {name: slot._replace(dtype=torch.float32) for name, slot in module.slots.items()}
            vars(copied).update(slots=slots, tie=None, run_options=module.run_options._replace(int8_activations=False))
        return copied

    return copy_of(layer)
