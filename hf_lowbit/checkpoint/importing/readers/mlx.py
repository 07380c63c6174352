"""MLX, as mlx-lm writes it. A module is quantized if it has scales, and experts are stacked."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.small_floats import MX_GROUP, mxfp4_matrix
from hf_lowbit.checkpoint.importing.readers.tensors import Reader, Tensors, agreeing, group_size_in, setting
from hf_lowbit.checkpoint.importing.source import CodedMatrix, Codes, Entry, Matrix, fused_experts, unpack_bits
from hf_lowbit.formats.headers import PLAIN_FLOATS
from hf_lowbit.methods.targets import Target

WIDTHS = (2, 3, 4, 5, 6, 8)
MODES = ("affine", "mxfp4")


def _affine(bits: int, group_size: int, stream: Tensor, scales: Tensor, biases: Tensor) -> CodedMatrix:
    def read(rows: slice) -> Codes:
        return Codes(unpack_bits(stream[rows], bits), scales[rows], offsets=biases[rows].float())

    return CodedMatrix("MLX", (len(stream), scales.shape[1] * group_size), bits, group_size, read)


class Mlx(Reader):
    title = "MLX"
    group_size: int
    altered_types = ("qwen3_5", "qwen3_next", "step3p5")  # it adds 1 to their norms

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        setting(settings, "mode", MODES, "affine")
        self.bits, self.group_size = setting(settings, "bits", WIDTHS), group_size_in(settings)

    def usually_holds(self, target: Target) -> bool:
        return True

    def entries(self, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
        experts: dict[str, dict[str, list[Matrix]]] = collections.defaultdict(dict)
        for name in tensors.before(".scales"):
            matrices, (block, is_stacked, part) = self._matrices(name, tensors), name.partition(".switch_mlp.")
            if is_stacked:
                experts[f"{block}.experts"][part] = matrices
            elif len(matrices) == 1:
                yield f"{name}.weight", matrices[0]
            else:
                raise ValueError(f"{name} is a stack, and only those under switch_mlp are known")
        for name, parts in experts.items():
            yield from fused_experts(name, *(parts.get(f"{p}_proj", []) for p in ("gate", "up", "down"))).items()

    def _matrices(self, name: str, tensors: Tensors) -> list[Matrix]:
        own = self.settings[name] if isinstance(self.settings.get(name), Mapping) else self.settings
        is_affine = setting(own, "mode", MODES, "affine") == "affine"
        declared = (setting(own, "bits", WIDTHS, 4), group_size_in(own, 64)) if is_affine else (4, MX_GROUP)
        is_stack = len(tensors.left[f"{name}.scales"].shape) == 3
        scales = tensors.take(f"{name}.scales", PLAIN_FLOATS if is_affine else ["U8"], *[None] * (2 + is_stack))
        stream = tensors.take(f"{name}.weight", ["U32"], *scales.shape[:-1], None)
        agreeing(name, [declared], scales.shape[-1] * declared[1], stream.shape[-1], scales.shape[-1])
        parts = [stream, scales, *([tensors.take(f"{name}.biases", PLAIN_FLOATS, *scales.shape)] if is_affine else [])]
        each = zip(*parts, strict=True) if is_stack else [tuple(parts)]
        return [_affine(*declared, *one) if is_affine else mxfp4_matrix(*one) for one in each]
