"""A file for each of the other tools' formats, and the finding of a GGUF file by its name."""

import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfFileSystem, hf_hub_download, try_to_load_from_cache

from hf_lowbit.checkpoint.importing.readers.gguf_file import split_names
from hf_lowbit.checkpoint.importing.source import Source


class GgufName(NamedTuple):
    repository: str | None
    """`None` for a local file."""
    parts: list[str]

    def paths(self, hub: dict[str, Any]) -> list[str]:
        if self.repository is None:
            return self.parts
        return [hf_hub_download(self.repository, part, **hub) for part in self.parts]

    def read(self, hub: dict[str, Any]) -> Source:
        return _reader().read(self.paths(hub))

    def read_headers(self) -> Source:
        """Downloads no weights, so the result may not be loaded."""
        repository = self.repository
        if repository is None or all(isinstance(try_to_load_from_cache(repository, p), str) for p in self.parts):
            return self.read({})
        return _reader().read([f"{repository}/{part}" for part in self.parts], HfFileSystem())


def _reader() -> Any:
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("reading a GGUF file needs the gguf package: pip install gguf")
    from hf_lowbit.checkpoint.importing.readers import gguf_model

    return gguf_model


def gguf_named(name: str, gguf_file: str | None = None, subfolder: str = "") -> GgufName | None:
    """By a path, by `owner/repository/file.gguf`, or by a folder or repository and a `gguf_file` in it."""
    if gguf_file is not None:
        is_local = os.path.isdir(name)
        return GgufName(
            None if is_local else name, split_names(str(Path(name, subfolder, gguf_file)) if is_local else gguf_file)
        )
    if os.path.isdir(name):
        if not any(Path(name, subfolder).glob("*config.json")) and (
            files := sorted(Path(name, subfolder).glob("*.gguf"))
        ):
            raise ValueError(f"{name} is a folder of GGUF files; name one of them, such as {files[0]}")
        return None
    if not name.lower().endswith(".gguf"):
        return None
    owner, *rest = name.split("/", 2)
    if len(rest) < 2 or not owner or owner.startswith((".", "~")) or Path(name).parent.is_dir():
        return GgufName(None, split_names(name))
    return GgufName(f"{owner}/{rest[0]}", split_names(rest[1]))
