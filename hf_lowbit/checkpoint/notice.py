"""Makes Transformers name this package when it opens a packed checkpoint without it.

Its load report prints the name of each unexpected tensor, so the advice is the name of an empty one. The first release
refuses unknown tensors in `*.safetensors`, so that tensor has a file of another type. An index lists the file beside
the weights, and config.json points at the index. The plugin itself needs none of the three.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from hf_lowbit.formats.headers import read_headers

TEXT = "NEEDS hf_lowbit: `import hf_lowbit` first, or use `hf-lowbit run`; without it the weights are random"
FILE = "needs_hf_lowbit.notice"
"""Sorts after the weights, since Transformers takes every file's type from the first one's name."""
INDEX = "needs_hf_lowbit.safetensors.index.json"
POINTER = "transformers_weights"
"""The field of config.json that names the file to load, whatever else the folder holds."""


def index_of(files: Iterable[Path], folder: Path, extra: dict[str, str] | None = None) -> str:
    """A shard index for `folder`, which the files are in or under."""
    tensors = read_headers(map(str, files)).values()
    weight_map = {tensor.key: Path(tensor.file).relative_to(folder).as_posix() for tensor in tensors}
    return json.dumps({"metadata": {}, "weight_map": weight_map | (extra or {})}, indent=2) + "\n"


def config_text(config: dict[str, Any], pointer: str | None) -> str:
    """config.json as Transformers writes it, pointing at this index or at none."""
    fields = {key: value for key, value in (config | {POINTER: pointer}).items() if key != POINTER or pointer}
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


def write(config_file: Path) -> None:
    """For a folder with one set of weights. The pointer would hide a second variant."""
    folder = config_file.parent
    save_file({TEXT: torch.empty(0, dtype=torch.int8, device="cpu")}, folder / FILE, {"format": "pt"})
    (folder / INDEX).write_text(index_of(sorted(folder.glob("*.safetensors")), folder, {TEXT: FILE}), encoding="utf-8")
    config_file.write_text(config_text(json.loads(config_file.read_bytes()), INDEX), encoding="utf-8")


def pass_over(config: PreTrainedConfig) -> None:
    """Has Transformers find the weights under their ordinary names, so that a copy of those alone still loads."""
    if getattr(config, POINTER, None) == INDEX:
        delattr(config, POINTER)
