"""The files of a source that are not its weights, and go with the packed model."""

import fnmatch
import json
import os
import shutil
from pathlib import Path, PurePosixPath

from huggingface_hub import snapshot_download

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
MODULES = "modules.json"
"""sentence-transformers' list of the steps around the model. Each has a folder, and some have weights of their own."""
PIPELINE_FILES = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")


def _is_weights(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in WEIGHTS)


def _step_patterns(folder: Path) -> list[str]:
    if not (folder / MODULES).is_file():
        return []
    try:
        return [f"{PurePosixPath(step['path'])}/*" for step in json.loads(read_text(folder / MODULES)) if step["path"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MODULES} is not a list of modules with a path each: {error!r}") from None


def pipeline_files(folder: Path) -> list[str]:
    """What sentence-transformers reads beside the model."""
    patterns = (*PIPELINE_FILES, *_step_patterns(folder))
    return [name for name in contents.list_files(folder) if contents.is_one_of(name, patterns)]


def fetch(name: str, revision: str | None = None) -> Path:
    """A folder with these files of a folder or a Hub id. The model's own weights are not fetched."""
    if os.path.isdir(name) or not contents.is_hub_id(name):
        return contents.source_folder(name)
    folder = Path(snapshot_download(name, revision=revision, ignore_patterns=list(WEIGHTS)))
    wanted = [*_step_patterns(folder), *contents.PREPROCESSING_FILES]
    return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))


def carry_over(source: Path, folder: Path) -> None:
    """Leaves out hidden files, and subfolders with other weights, such as `onnx/` or `checkpoint-500/`."""
    names = [name for name in contents.list_files(source) if "/." not in f"/{name}"]
    others = {name.partition("/")[0] for name in names if _is_weights(name)}
    needed = {*pipeline_files(source), *(n for n in names if contents.is_one_of(n, contents.PREPROCESSING_FILES))}
    for name in names:
        if name in needed or not (name in REWRITTEN + OTHER_QUANTIZERS or name.partition("/")[0] in others):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
            contents.scrub(folder / name)
