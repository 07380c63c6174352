"""AWQ's GEMM layout, as AutoAWQ writes it: codes and zeros both run across the outputs, interleaved."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.tensors import (
    Reader,
    Tensors,
    agreeing,
    group_size_in,
    setting,
    words,
)
from hf_lowbit.checkpoint.importing.source import CodedMatrix, Codes, Entry, unpack_bits
from hf_lowbit.formats.headers import PLAIN_FLOATS


def _outputs(packed: Tensor, rows: slice) -> Tensor:
    """A word holds its four even outputs and then its four odd ones."""
    first, skipped = divmod(rows.start, 8)
    nibbles = unpack_bits(packed[:, first : words(rows.stop, 4)], 4).unflatten(1, (-1, 2, 4))
    return nibbles.permute(1, 3, 2, 0).flatten(0, 2)[skipped : skipped + rows.stop - rows.start]


class Awq(Reader):
    title = "AWQ"
    group_size: int

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for key in ("version", "format", "checkpoint_format"):
            setting(settings, key, ["gemm"], "gemm")
        setting(settings, "backend", ("auto", "autoawq", "auto_trainable"), "auto")
        self.bits, self.group_size = setting(settings, "bits", [4], 4), group_size_in(settings, 128)

    def entries(self, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
        for name in tensors.before(".qweight"):
            yield f"{name}.weight", self._matrix(name, tensors)
        if scaled := tensors.before(".scales"):
            raise ValueError(f"it scales an activation function, {scaled[0]}, which is not supported")

    def _matrix(self, name: str, tensors: Tensors) -> CodedMatrix:
        codes = tensors.take(f"{name}.qweight", ["I32"], None, None)
        inputs, outputs = len(codes), 8 * codes.shape[1]
        scales = tensors.take(f"{name}.scales", PLAIN_FLOATS, None, outputs)
        zeros = tensors.take(f"{name}.qzeros", ["I32"], len(scales), codes.shape[1])
        _, group_size = agreeing(name, [(4, self.group_size)], inputs, words(inputs, 4), len(scales))

        def read(rows: slice) -> Codes:
            return Codes(_outputs(codes, rows), scales[:, rows].T, _outputs(zeros, rows))

        return CodedMatrix(self.title, (outputs, inputs), 4, group_size, read)
