"""Saves that Transformers would carry out, and that would lose weights or write ones that do not load."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.checkpoint import notice
from hf_lowbit.checkpoint.publishing import existing_files, lineage

INCIDENTAL_FIELDS = ("transformers_version", "dtype", "use_cache", lineage.TUNED)
"""Of config.json: they have no say in which weights it describes."""


def _are_equal(given: torch.Tensor, own: torch.Tensor) -> bool:
    if given.is_meta or own.is_meta:
        return given.is_meta and own.is_meta
    return torch.equal(given.to(own.device), own)


def _refuse_other_state(model: PreTrainedModel, given: dict[str, torch.Tensor]) -> None:
    """Transformers saves a quantized model's own tensors, whatever `state_dict` it is handed."""
    own = model.state_dict()
    differing = (given.keys() ^ own.keys()) or {key for key in own if not _are_equal(given[key], own[key])}
    if differing:
        raise ValueError(
            f"a packed model saves only its own tensors, and state_dict differs from them in {min(differing)}. "
            "Load it into the model first."
        )


def essence(config: dict[Any, Any]) -> dict[Any, Any]:
    """The fields that say what the model computes."""
    return {
        key: essence(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in INCIDENTAL_FIELDS
        and not str(key).startswith("_")
        and (key, value) != (notice.POINTER, notice.INDEX)
    }


def refuse_other_config(
    where: object, other: str, old: dict[str, Any], new: dict[str, Any], variant: str | None
) -> None:
    """All variants in a folder or a repository share one config.json, which says how each layer is stored."""
    if (old := essence(old)) != (new := essence(new)):
        field = min(key for key in old | new if old.get(key, ...) != new.get(key, ...))
        what = f"the variant {variant!r}" if variant else "this model"
        raise ValueError(
            f"cannot save {what} to {where}: its config.json would no longer describe {other}, as `{field}` "
            "differs. Save it elsewhere."
        )


def shared_config(old: dict[str, Any], new: dict[str, Any]) -> str:
    """config.json for several variants. It says whether they are tuned only if that is the same for all."""
    is_common = old.get(lineage.TUNED) == new.get(lineage.TUNED)
    return notice.config_text({key: value for key, value in new.items() if is_common or key != lineage.TUNED}, None)


def check_save(model: PreTrainedModel, folder: Path, options: dict[str, Any]) -> None:
    """Called before anything is written."""
    if folder.is_file():
        raise NotADirectoryError(f"cannot save to {folder}: it is a file")
    if options.get("distributed_checkpoint"):
        raise ValueError(
            "cannot save a packed model with distributed_checkpoint=True: those files would not say how its layers are "
            "packed. Save without it."
        )
    if compat.has_adapter(model):
        return
    if folder.resolve() in model.hf_quantizer.offload_folders:
        raise ValueError(f"cannot save to {folder}: layers offloaded to disk are read from it. Save to another folder.")
    existing_files.refuse_adapter(folder)
    existing_files.refuse_foreign_weights(folder)
    if options.get("state_dict") is not None:
        _refuse_other_state(model, options["state_dict"])
