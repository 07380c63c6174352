"""The files of a source that are not its weights, and go with the packed model."""

import contextlib
import fnmatch
import glob
import json
import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, IncompleteSnapshotError, LocalEntryNotFoundError
from huggingface_hub.utils import tqdm

from hf_lowbit.publish import contents
from hf_lowbit.text.files import read_text

WEIGHT_SUFFIXES = (
    "safetensors bin pt pth ckpt* h5 keras msgpack ot npz pb tflite nemo onnx* gguf ggml llamafile mlmodel"
)
WEIGHTS = tuple(f"*.{suffix}{index}" for suffix in WEIGHT_SUFFIXES.split() for index in ("", ".index*.json"))
"""In any framework's format. An optimizer's state has these endings too."""
REWRITTEN = (
    contents.CONFIG,
    contents.GENERATION_CONFIG,
    contents.CARD,
    *contents.ADAPTER_FILES,
    *contents.NOTICE_FILES,
)
OTHER_QUANTIZERS = (
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quant_log.csv",
    "recipe.yaml",
)
"""They describe the source's weights, and some runtimes would believe them."""


def _is_weights(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in WEIGHTS)


def _step_patterns(folder: Path) -> list[str]:
    if not (path := folder / contents.MODULES).is_file():
        return []
    try:
        return [f"{PurePosixPath(step['path'])}/*" for step in json.loads(read_text(path)) if step["path"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a list of modules with a path each: {error!r}") from None


def pipeline_files(folder: Path) -> list[str]:
    """What sentence-transformers reads beside the model."""
    patterns = (*contents.PIPELINE_FILES, *_step_patterns(folder))
    return [name for name in contents.list_files(folder) if contents.is_one_of(name, patterns)]


def _to_carry_over(folder: Path, names: Sequence[str]) -> list[str]:
    """Leaves out hidden files, and subfolders with other weights, such as `onnx/` or `checkpoint-500/`."""
    names = [name for name in names if "/." not in f"/{name}"]
    left_out = {*REWRITTEN, *OTHER_QUANTIZERS, *(name.partition("/")[0] for name in names if _is_weights(name))}
    needed = (*contents.PIPELINE_FILES, *_step_patterns(folder), *contents.PREPROCESSING_FILES)
    return [name for name in names if contents.is_one_of(name, needed) or name.partition("/")[0] not in left_out]


class _NoBar(tqdm):
    """The files are small, and a snapshot would show three empty bars even when it is cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_NoBar))
    except IncompleteSnapshotError as error:  # `fetch` says what is missing
        return Path(error.snapshot_path)


class Companions(NamedTuple):
    folder: Path
    names: Sequence[str] = ()

    def copy_to(self, target: Path) -> None:
        for name in self.names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, target / name)
            # Another program's config need not be strict JSON, and then no save of Transformers' wrote it.
            with contextlib.nullcontext() if contents.is_checkpoint_file(name) else contextlib.suppress(ValueError):
                contents.scrub(target / name)


def fetch(name: str, revision: str | None = None) -> Companions:
    """Those of a folder or a Hub id, beside its configs and any adapter. The model's own weights are not fetched."""
    if os.path.isdir(name):
        return Companions(Path(name), _to_carry_over(Path(name), contents.list_files(Path(name))))
    if os.path.exists(name) or not contents.is_hub_id(name):
        raise ValueError(f"{name} is neither a folder nor a Hub id")
    folder = _download(name, revision, [contents.CONFIG, contents.CARD, contents.MODULES])
    try:
        listed = [file.path for file in get_cached_repo_tree(name, revision=folder.name)]
    except CachedRepoTreeNotFoundError:
        warnings.warn(f"The Hub cannot be reached, so only the cached files of {name} are carried over.", stacklevel=2)
        listed = contents.list_files(folder)
    names = _to_carry_over(folder, listed)
    with contextlib.suppress(LocalEntryNotFoundError):
        _download(name, folder.name, [*map(glob.escape, names), contents.CONFIG, *contents.ADAPTER_FILES])
    if missing := [one for one in names if not (folder / one).is_file()]:
        warnings.warn(f"The Hub cannot be reached, so the result lacks {', '.join(missing)} of {name}.", stacklevel=2)
    return Companions(folder, [one for one in names if one not in missing])
