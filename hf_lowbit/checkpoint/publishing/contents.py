"""What the files of a checkpoint are for, which of them go stale, and what they must not reveal."""

import fnmatch
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_lowbit.checkpoint import notice
from hf_lowbit.compat import NAME_OR_PATH_KEY
from hf_lowbit.config import QUANT_METHOD

CARD = "README.md"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WORKSPACE = ".saving.partial"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.*.json", "tokenizer_config.json", "tokenizer.model*", "*.tokenizer", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "*vocab.json", "vocab-*.json", "merges.txt"),
    *("*piece*.model", "spm*.model", "*.spm", "*.tiktoken", "tiktoken.model", "bpe.codes", "dict.txt"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
)
PROCESSOR_FILES = (
    *("*processor_config.json", "audio_tokenizer_config.json", "alphabet.json"),
    *(f"language_model/{name}" for name in ("attrs.json", "unigrams.txt", "*.arpa", "*.bin", "*.binary")),
    *(f"*_tokenizer/{name}" for name in (CONFIG, "*.safetensors", "*processor_config.json", *TOKENIZER_FILES)),
    *(f"*_tokenizer/{name}" for name in ("chat_template.jinja", "chat_template.json")),
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
PREPROCESSING_FILES = (*TOKENIZER_FILES, *PROCESSOR_FILES, *TEMPLATE_FILES)
MODULES = "modules.json"
"""sentence-transformers' list of the steps around the model. Each has a folder, and some have weights of their own."""
PIPELINE_FILES = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
LICENCE_FILES = ("*LICEN[CS]E*", "*[Ll]icen[cs]e*", "NOTICE*", "USE_POLICY*")
"""What a card may name as its licence. Without that word from the card, a name must match `LICENCE`."""
NOTICE_FILES = (notice.FILE, notice.INDEX)
MODEL_WEIGHTS = re.compile(r"(?:model|pytorch_model)(?:\.(.+?))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)")
"""Its group is the variant."""
LICENCE = re.compile(
    r"(?!.*(?i:key))(?:[A-Z\d_.-]*(?:LICEN[CS]E|NOTICE|COPYING|USE_POLICY)(?:[\w-]|\.[A-Z\d])*|(?i:licen[cs]e|notice))"
    r"(?i:\.(?:md|txt|rst|pdf|html))?"
)
"""Takes `MODEL_LICENSE` and `LICENSE-2.0.txt`, and neither `license.key` nor `license_plates.txt`."""


def is_one_of(name: str, patterns: Iterable[str]) -> bool:
    """For a path inside a checkpoint. Only a pattern that names a folder reaches into one."""
    return any(fnmatch.fnmatchcase(name, pattern) and ("/" in name) == ("/" in pattern) for pattern in patterns)


def is_weight_file(name: str, variant: str | None = None) -> bool:
    """Whether `from_pretrained` could take it for the weights, whole or sharded, or for their index."""
    suffix = re.escape(f".{variant}") if variant else ""
    return bool(
        re.fullmatch(rf"model{suffix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{suffix}\.json", name)
    )


def is_model_weights(name: str) -> bool:
    """Of any variant, as safetensors or pickled."""
    return bool(MODEL_WEIGHTS.fullmatch(name))


def other_weight_files(names: Iterable[str], variant: str | None) -> list[str]:
    """The weights of every variant but this one, where `None` is the default."""
    return sorted(name for name in names if (found := MODEL_WEIGHTS.fullmatch(name)) and found[1] != (variant or None))


def is_step_file(name: str) -> bool:
    """Whether a step of a sentence-transformers pipeline reads it, given that it is in or under the step's folder."""
    name = name.rpartition("/")[2]
    patterns = (CONFIG, "*_config.json", "*.index.json", notice.FILE, *PREPROCESSING_FILES)
    return is_model_weights(name) or is_one_of(name, patterns)


def is_checkpoint_file(name: str) -> bool:
    return is_weight_file(name) or is_one_of(name, (CONFIG, GENERATION_CONFIG, *NOTICE_FILES, *PREPROCESSING_FILES))


def stale_files(present: Iterable[str], written: Iterable[str], variant: str | None = None) -> list[str]:
    """Files of an earlier checkpoint that would be loaded in place of, or on top of, those just written."""
    written = set(written)
    kinds = (TOKENIZER_FILES, PROCESSOR_FILES, TEMPLATE_FILES)
    preprocessing = [pattern for kind in kinds if any(is_one_of(name, kind) for name in written) for pattern in kind]
    if "tokenizer_config.json" in written:
        preprocessing += TEMPLATE_FILES  # they would override the template inside it
    return sorted(
        name
        for name in set(present) - written
        if is_weight_file(name, variant) or is_one_of(name, (*ADAPTER_FILES, *NOTICE_FILES, *preprocessing))
    )


def stale_pipeline(present: Iterable[str], written: Iterable[str]) -> list[str]:
    """The steps that sentence-transformers would run around the new model, though they were the old one's."""
    present = set(present)
    return sorted(
        name
        for name in present - set(written)
        if is_one_of(name, PIPELINE_FILES)
        or (MODULES in present and re.match(r"\d\d?_[A-Z]\w*/", name) and is_step_file(name))
    )


def list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def weight_bytes(folder: Path, variant: str | None = None) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors") if is_weight_file(path.name, variant))


def is_hub_id(name: object) -> bool:
    """Whether the name has the form of one. A relative path may have that form too."""
    if not isinstance(name, str):
        return False
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not name.endswith("\n")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None


def read_config(folder: Path) -> dict[str, Any]:
    """Empty where the folder has none."""
    config = _read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    return config if isinstance(config, dict) else {}


def describes_packed(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD


def is_packed(folder: Path) -> bool:
    return describes_packed(read_config(folder))


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if key in ("token", "use_auth_token"):
        return value.startswith("hf_")
    is_path = "/" in value or "\\" in value
    return key in (NAME_OR_PATH_KEY, "name_or_path", "cache_dir") or (key.endswith("_file") and is_path)


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if not _is_private(key, item)}
    return value


def scrub(path: Path) -> None:
    """Takes local paths and access tokens, which earlier loads and saves leave behind, out of a config file."""
    if path.name.endswith(CONFIG):
        fields = _read_json(path)
        if (public := _public(fields)) != fields:
            path.write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")
