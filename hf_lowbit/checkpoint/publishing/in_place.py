"""Replaces the checkpoint in a folder so that, at every moment, the old model or the new one loads from it.

The folder itself stays, since it may be the working directory, or take a training run's logs meanwhile. The new files
are written whole in a hidden subfolder. One rename then sends loaders to them there, and they are linked into place.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from hf_lowbit.checkpoint import notice
from hf_lowbit.checkpoint.publishing import contents
from hf_lowbit.checkpoint.publishing.output import limit_mode, link, locked, replace_text, seal, writing

WORKSPACE = ".saving.partial"
DETOUR = "detour.safetensors.index.json"


def _sweep(folder: Path) -> None:
    """Removes what this save or a killed one left, unless the folder's model is still read from there."""
    pointers = [*folder.glob(contents.CONFIG), *folder.glob("model.safetensors.index*.json")]
    for stage in (folder / WORKSPACE).glob("*/"):
        if not any(f"{WORKSPACE}/{stage.name}/".encode() in path.read_bytes() for path in pointers):
            shutil.rmtree(stage, ignore_errors=True)


def _detour(stage: Path, folder: Path, variant: str | None) -> None:
    """Makes the staged weights the ones that load, without touching another variant's."""
    index = notice.index_of(stage.glob("*.safetensors"), folder)
    if contents.other_weight_files(os.listdir(folder), variant):
        suffix = f".{variant}" if variant else ""
        replace_text(folder / f"model.safetensors.index{suffix}.json", index)
        (folder / f"model{suffix}.safetensors").unlink(missing_ok=True)  # it would be preferred to the index
    else:
        replace_text(stage / DETOUR, index)
        pointer = (stage / DETOUR).relative_to(folder).as_posix()
        replace_text(folder / contents.CONFIG, notice.config_text(contents.read_config(stage), pointer))


def _commit(stage: Path, folder: Path, variant: str | None) -> None:
    seal(stage)
    names = contents.list_files(stage)
    for name in names:
        limit_mode(stage / name, folder / name)
    # An adapter comes without config.json, and replaces no model.
    is_model = contents.CONFIG in names
    replaces = is_model and (folder / contents.CONFIG).exists()
    if replaces:
        _detour(stage, folder, variant)
    # An index goes after the shards that it lists.
    for name in sorted(set(names) - {contents.CONFIG}, key=lambda name: name.endswith(".json")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        moving = stage / name
        if replaces:
            link(stage / name, moving := stage / "link")
        moving.replace(folder / name)
    if is_model:
        stale = set(os.listdir(folder)) - set(names)
        for name in stale:
            if contents.is_weight_file(name, variant):
                (folder / name).unlink()
        (stage / contents.CONFIG).replace(folder / contents.CONFIG)
        for name in stale.intersection(contents.NOTICE_FILES):
            (folder / name).unlink()


@contextlib.contextmanager
def staged_files(folder: Path, variant: str | None) -> Iterator[Path]:
    """An empty folder whose files go into `folder` if the block ends without an error."""
    with locked(folder / WORKSPACE, folder):
        _sweep(folder)
        try:
            with writing(folder):
                stage = folder / WORKSPACE / uuid.uuid4().hex
                stage.mkdir()
                yield stage
            try:
                _commit(stage, folder, variant)
            except OSError as error:
                raise OSError(f"cannot finish saving to {folder}, whose old or new model is whole: {error}") from error
        finally:
            _sweep(folder)
