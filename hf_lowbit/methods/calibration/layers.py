"""The packed layers of a model under calibration, beside the float weights that they came from."""

import contextlib
import tempfile
from collections.abc import Mapping
from typing import cast

import torch
from torch import nn

from hf_lowbit import backends
from hf_lowbit.backends import RunOptions
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.methods import quantize_weight
from hf_lowbit.methods.calibration.heap import release_freed_memory
from hf_lowbit.methods.calibration.source import FloatWeights
from hf_lowbit.methods.packing import install_target, weight_named
from hf_lowbit.methods.targets import Target
from hf_lowbit.nn import PackedModule

SOUND_BITS = 4
"""Without calibration, a narrower model writes text and gives gradients that are unlike the float model's."""
LARGEST_MISMATCH = 0.8
"""Relative error of a packed weight against its own source: up to 0.5 at 2 bits, and 1.4 against any other."""
CHECKED_ROWS = 64


def _is_source_of(packed: PackedWeight, weight: torch.Tensor) -> bool:
    if weight.shape != packed.scheme.shape or not weight.is_floating_point():
        return False
    rows = torch.linspace(0, packed.scheme.out_features - 1, CHECKED_ROWS, dtype=torch.float64, device="cpu").long()
    first, matrix = (packed.expert(-1), weight[-1]) if packed.scheme.experts else (packed, weight)
    held = backends.lookup(rows.to(first.data.device), first, torch.float32, RunOptions("reference", False))
    read = matrix[rows.to(matrix.device)].cpu().double()
    # Rows too small for a float16 scale are packed as zeros.
    return bool((held.cpu() - read).norm() <= LARGEST_MISMATCH * read.norm() or not held.any())


def _mapped(data: torch.Tensor) -> torch.Tensor:
    """A copy in a nameless temporary file, whose pages the system can drop when memory is short."""
    with tempfile.NamedTemporaryFile(prefix="hf_lowbit") as file:
        file.write(data.numpy().data)
        file.flush()
        try:
            return torch.from_file(file.name, shared=False, size=data.numel(), dtype=data.dtype).view(data.shape)
        except RuntimeError as error:
            raise OSError(error) from None


class Layers:
    """`targets` are the schemes to end with. Until `finish`, a layer may hold another."""

    def __init__(self, model: nn.Module, targets: Mapping[str, Target], source: FloatWeights) -> None:
        self.model, self.targets, self.source = model, dict(targets), source
        self.notes: dict[str, str] = {}
        self.calibrated: set[str] = set()
        self.unreadable: set[str] = set()

    def packed(self, name: str) -> PackedWeight:
        return weight_named(self.model, name).packed

    def device(self, name: str) -> torch.device:
        return self.packed(name).data.device

    def read(self, name: str) -> torch.Tensor | None:
        """The float weight as `[..., out, in]`, if the source gives the very weight that the layer was packed from."""
        weight = self.source(self.targets[name].names)
        if weight is not None and weight.ndim > 1:
            weight = weight.mT if weight_named(self.model, name).transposed else weight
            if _is_source_of(self.packed(name), weight):
                return weight
        self.unreadable.add(name)
        self.leave(name, "its float weight could not be read again")
        return None

    def leave(self, name: str, reason: str) -> None:
        self.notes[name] = f"not calibrated: {reason}"

    def replace(self, name: str, packed: PackedWeight, *, calibrated: bool = False) -> None:
        module = cast(PackedModule, weight_named(self.model, name).module)
        install_target(self.model, self.targets[name], packed, module.run_options)
        release_freed_memory()
        if calibrated:
            self.calibrated.add(name)

    def _without_data(self, name: str, scheme: Scheme) -> PackedWeight | None:
        weight = self.read(name)
        return None if weight is None else quantize_weight(weight.to(self.device(name)), scheme)

    def widen(self, gpu_reserve: int) -> None:
        """Gives narrow layers `SOUND_BITS` for now: in mapped files on a CPU, and on a GPU while it has room."""
        for name, target in self.targets.items():
            device = self.device(name)
            has_room = device.type == "cpu" or (
                device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > gpu_reserve
            )
            if target.scheme.bits < SOUND_BITS and has_room:
                packed = self._without_data(name, target.scheme._replace(bits=SOUND_BITS))
                # Without room for temporary files, the narrow layer will do.
                with contextlib.suppress(OSError):
                    if packed is not None:
                        self.replace(name, packed._replace(data=_mapped(packed.data)) if packed.data.is_cpu else packed)

    def settle_embeddings(self) -> None:
        """They are never waited for, so every later layer is to be calibrated on their final scheme."""
        for name, target in self.targets.items():
            is_table = any(isinstance(weight_named(self.model, n).module, nn.Embedding) for n in target.names)
            is_unsettled = is_table and self.packed(name).scheme != target.scheme
            if is_unsettled and (packed := self._without_data(name, target.scheme)):
                self.replace(name, packed)

    def finish(self) -> None:
        """Gives its target's scheme to each layer that calibration did not reach, and notes which those are."""
        for name, target in self.targets.items():
            if self.packed(name).scheme != target.scheme and (packed := self._without_data(name, target.scheme)):
                self.replace(name, packed)
            only_looked_up = all(isinstance(weight_named(self.model, n).module, nn.Embedding) for n in target.names)
            if name not in self.calibrated and name not in self.notes and not only_looked_up:
                self.leave(name, "no calibration input went through it")
