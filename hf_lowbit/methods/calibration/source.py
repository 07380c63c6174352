"""Reads single float weights from the source checkpoint again, as Transformers' loader gave them."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from hf_lowbit.compat import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from hf_lowbit.formats.headers import read_headers
from hf_lowbit.methods.targets import Target

Conversion: TypeAlias = WeightRenaming | WeightConverter
"""A step from the tensors of a file to those of a model."""
FloatWeights = Callable[[Sequence[str]], torch.Tensor | None]
"""Gives the float weight that goes by these names as its module would keep it, or `None` if that cannot be had."""


def _from_safetensors(file: str, key: str) -> torch.Tensor:
    with safe_open(file, "pt") as opened:
        tensor: torch.Tensor = opened.get_tensor(key)
    return tensor


def _readers(files: list[str]) -> dict[str, Callable[[], torch.Tensor]]:
    """A function for each key of the files. Both formats are memory-mapped."""
    readers: dict[str, Callable[[], torch.Tensor]] = {
        key: functools.partial(_from_safetensors, stored.file, key) for key, stored in read_headers(files).items()
    }
    for file in files:
        if file.endswith(".bin"):
            try:
                tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            except RuntimeError:
                continue  # the format from before torch 1.6, which can only be read whole
            readers |= {key: functools.partial(tensors.__getitem__, key) for key in tensors}
    return readers


class CheckpointWeights:
    """`FloatWeights` that follow the loader's renamings and conversions, such as the stacking of experts."""

    def __init__(
        self, model: PreTrainedModel, targets: Iterable[Target], files: list[str], conversions: list[Conversion]
    ) -> None:
        self.model, self.readers = model, _readers(files)
        known = dict.fromkeys([*model.state_dict(), *(name for target in targets for name in target.names)], True)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self.plain: dict[str, str] = {}
        self.converted: dict[str, tuple[Any, str, list[tuple[str, str]]]] = {}
        for key in sorted(self.readers, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if pattern is None:
                self.plain[name] = key
                continue
            converter = by_pattern[pattern]
            # A converter that splits a tensor is filed under the first of the names that it makes.
            for made in converter.target_patterns:
                entry = self.converted.setdefault(
                    name.replace(converter.target_patterns[0], made), (converter, name, [])
                )
                entry[2].append((key, pattern))

    def _convert(self, name: str) -> torch.Tensor | None:
        template, first_name, sources = self.converted[name]
        converter = copy.deepcopy(template)
        for key, pattern in sources:
            converter.add_tensor(first_name, key, pattern, self.readers[key])
        made = converter.convert(first_name, model=self.model, config=self.model.config).get(name)
        return made[0] if isinstance(made, list) else made

    def __call__(self, names: Sequence[str]) -> torch.Tensor | None:
        for name in names:
            if name in self.converted:
                return self._convert(name)
            if name in self.plain:
                return self.readers[self.plain[name]]()
        return None
