"""Gives a loaded model the dtypes that `from_pretrained(dtype=...)` would have given it."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterator

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.methods.packing import loaded_dtype
from hf_lowbit.planning.recipe import skeleton


def _tensors(module: nn.Module, *, recurse: bool) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(
        module.named_parameters(recurse=recurse, remove_duplicate=not recurse),
        module.named_buffers(recurse=recurse, remove_duplicate=False),
    )


def _declared_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By name, for the Transformers models in it. Some keep a router or a norm in float32."""
    declared: dict[str, torch.dtype] = {}
    for path, part in transformers_models(model):
        # A class of the user's own may need more than a config to be built.
        with contextlib.suppress(ValueError):
            twin = skeleton.build(part.config, dtype, architecture=type(part))
            saved = twin.state_dict().keys()
            for name, tensor in _tensors(twin, recurse=True):
                own = loaded_dtype(twin, name, tensor) if name in saved else tensor.dtype
                declared[f"{path}.{name}".lstrip(".")] = own if own.is_floating_point else dtype
    return declared


def transformers_models(model: nn.Module, path: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    """The model itself if it is one, and otherwise the outermost ones in it."""
    if isinstance(model, PreTrainedModel):
        yield path, model
        return
    for name, child in model.named_children():
        yield from transformers_models(child, f"{path}.{name}".lstrip("."))


def _converter(wanted: dict[int, torch.dtype], other: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.to(wanted.get(id(tensor), other)) if tensor.is_floating_point() else tensor


class Cast:
    """For a `compute_dtype` of "auto" it does nothing."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | str) -> None:
        self.model, self.dtype = model, dtype
        self.declared = _declared_dtypes(model, dtype) if isinstance(dtype, torch.dtype) else {}

    def apply(self, spared: Container[str] = ()) -> None:
        """To every float tensor but the `spared` ones, and to the dtype that packed weights are read in."""
        if not isinstance(self.dtype, torch.dtype):
            return
        for path, module in self.model.named_modules():
            prefix = f"{path}." if path else ""
            wanted: dict[int, torch.dtype] = {}
            for name, tensor in _tensors(module, recurse=False):
                # Buffers such as rotary frequencies keep their precision.
                default = tensor.dtype if name in compat.non_persistent_buffers(module) else self.dtype
                own = tensor.dtype if prefix + name in spared else self.declared.get(prefix + name, default)
                wanted |= dict.fromkeys(map(id, (tensor, tensor.grad if tensor.is_leaf else None)), own)
            module._apply(_converter(wanted, self.declared.get(f"{prefix}weight", self.dtype)), recurse=False)
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                for one in filter(None, (config, *(getattr(config, key, None) for key in config.sub_configs))):
                    one.dtype = self.dtype
