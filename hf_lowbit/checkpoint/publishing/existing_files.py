"""What a folder already holds that a new checkpoint must not replace, or be loaded together with."""

import collections
import hashlib
import os
import re
from pathlib import Path

from hf_lowbit.checkpoint.publishing import contents
from hf_lowbit.formats.headers import read_headers
from hf_lowbit.nn.slots import DATA_SUFFIX

WEIGHTS_OF_A_CONFIG = ("*.safetensors", "*model*.bin", "*model*.pt", "*.pth", "*.h5", "*.msgpack", "*.npz", "*.onnx")
"""Whatever reads the config.json beside them, which a new checkpoint replaces."""
TRAINER_STATE = ("rng_state*.pth",)
CHECKSUM = "<!-- hf_lowbit: exported weights, sha256="


def _is_packed(files: list[Path]) -> bool | None:
    """Whether they have a descriptor beside its codes, as no other format does. `None` if they cannot be read."""
    try:
        tensors = read_headers(map(str, files))
    except ValueError:
        return None
    return any(tensor.dtype == "I32" and key + DATA_SUFFIX in tensors for key, tensor in tensors.items())


def foreign_weights(folder: Path) -> list[str]:
    """Weights that we did not pack, and that a new checkpoint would delete, hide or leave without their config.

    The tensors decide, since a config may be another save's, and a first save that was killed has left none.
    """
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    try:
        config = contents.read_config(folder)
    except ValueError:
        config = {}
    is_ours = contents.describes_packed(config)
    if is_ours and not config["quantization_config"].get("packed"):
        return []  # every layer was left in float
    sets = collections.defaultdict(list)
    for name in names:
        if is_ours:
            is_at_risk = name.endswith(".safetensors") and contents.is_model_weights(name)
        else:
            is_described = contents.CONFIG in names and contents.is_one_of(name, WEIGHTS_OF_A_CONFIG)
            is_at_risk = contents.is_model_weights(name) or is_described
        if is_at_risk and not contents.is_one_of(name, (*TRAINER_STATE, *contents.ADAPTER_FILES)):
            sets[re.sub(r"-\d+(?=-of-\d+\.)", "", name)].append(folder / name)
    # Our own checkpoint may be saved again when it is damaged, or has lost the shards that show what it is.
    verdicts = {key: _is_packed(files) for key, files in sets.items()}
    return [
        file.name
        for key, files in sets.items()
        if not (verdicts[key] or (is_ours and (verdicts[key] is None or _lacks_shards(key, files))))
        for file in files
    ]


def _lacks_shards(name: str, files: list[Path]) -> bool:
    return (found := re.search(r"-of-(\d+)\.", name)) is not None and len(files) < int(found[1])


def refuse_foreign_weights(folder: Path) -> None:
    if folder.is_dir() and (names := foreign_weights(folder)):
        raise ValueError(
            f"cannot save to {folder}: it holds a float model or another tool's ({names[0]}), which this would "
            "replace. Save to another folder, or delete that model first."
        )


def refuse_adapter(folder: Path) -> None:
    if (folder / contents.ADAPTER_FILES[0]).exists():
        raise ValueError(
            f"cannot save to {folder}: it holds a PEFT adapter ({contents.ADAPTER_FILES[0]}), which `from_pretrained` "
            "would apply on top of these weights, even if it is merged into them. Save to another folder."
        )


def export_checksum(folder: Path) -> str:
    """A comment for an export's card, which proves later that the weights beside it are still the exported ones."""
    digest = hashlib.sha256()
    for name in foreign_weights(folder):
        with open(folder / name, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{CHECKSUM}{digest.hexdigest()} -->"


def _is_export(folder: Path) -> bool:
    card = (folder / contents.CARD).read_bytes() if (folder / contents.CARD).is_file() else b""
    return CHECKSUM.encode() in card and export_checksum(folder).encode() in card


def refuse_as_output(out: Path, sources: tuple[Path, ...], overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"{out} is a file, and the output is a folder")
    # A folder of links, as in the Hub's cache, keeps its bytes elsewhere.
    inputs = [path.resolve() for source in sources for path in (source, *filter(Path.is_file, source.iterdir()))]
    if any(out.samefile(folder) for path in inputs for folder in (path, *path.parents)):
        raise ValueError(f"{out} holds the input, which is never overwritten; choose another folder")
    refuse_adapter(out)
    if not _is_export(out):
        refuse_foreign_weights(out)
    if set(os.listdir(out)) - {contents.WORKSPACE} and not overwrite:
        raise ValueError(f"{out} exists already; pass --overwrite to replace the checkpoint in it")
    if variants := contents.other_weight_files(os.listdir(out), None):
        raise ValueError(f"{out} also holds {variants[0]}, which needs the config.json there; choose another folder")
    if not (out / contents.CONFIG).exists() and any(path.is_dir() for path in out.glob("[!.]*")):
        raise ValueError(f"{out} holds other folders and no checkpoint; name a new folder inside it")
