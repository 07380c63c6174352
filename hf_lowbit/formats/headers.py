"""Reads and checks the headers of a checkpoint's files before any weight is loaded."""

from collections.abc import Iterable
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

QUANTIZED_SUFFIXES = ("weight", "weight_packed", "_blocks", "_proj", "W_q")
PLAIN_FLOATS = ("F16", "BF16", "F32", "F64")


class StoredTensor(NamedTuple):
    file: str
    key: str
    dtype: str
    """As safetensors spells it, such as `I8`."""
    shape: tuple[int, ...]


def read_headers(files: Iterable[str] | None) -> dict[str, StoredTensor]:
    """Every tensor of the safetensors files among these, by key."""
    tensors = {}
    for file in map(str, files or ()):
        if not file.endswith(".safetensors"):
            continue
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (not a dict)
                    part = opened.get_slice(key)
                    tensors[key] = StoredTensor(file, key, part.get_dtype(), tuple(part.get_shape()))
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{file} is missing, truncated or damaged: {error}") from None
    return tensors


def refuse_quantized_source(tensors: dict[str, StoredTensor]) -> None:
    """Transformers would cast another quantizer's integers to float, and they would pass for weights."""
    for tensor in tensors.values():
        if len(tensor.shape) >= 2 and tensor.dtype not in PLAIN_FLOATS and tensor.key.endswith(QUANTIZED_SUFFIXES):
            raise ValueError(
                f"the model is already quantized: {tensor.key} in {tensor.file} is {tensor.dtype}, not float. "
                "`hf_lowbit.load` opens other tools' checkpoints, given the quantization_config in their config.json."
            )
