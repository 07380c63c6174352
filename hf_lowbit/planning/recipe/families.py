"""What is known of each model family's float16 range."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING, PreTrainedConfig

from hf_lowbit import compat
from hf_lowbit.text.files import read_text


class Family(NamedTuple):
    name: str
    pattern: str
    prefers_float16: bool = False
    overflows_float16: bool = False


# The patterns serve names and model types alike. `phi` and `t5` are short enough to turn up inside other words.
PHI_3 = Family("phi-3", r"(?<![a-z])phi-?(3|moe)", prefers_float16=True)
PHI_4 = Family("phi-4", r"(?<![a-z])phi-?4")
FAMILIES = (
    Family("qwen2", r"qwen-?2", prefers_float16=True),
    Family("qwen2.5", r"qwen-?2[.-]5", prefers_float16=True),
    PHI_3,
    Family("phi-3.5", r"(?<![a-z])phi-?3[.-]5", prefers_float16=True),
    PHI_4,
    Family("mistral", r"mistral"),
    Family("llama-2", r"llama-?2"),
    Family("llama-3", r"llama-?3"),
    Family("gemma", r"gemma", overflows_float16=True),
    Family("gemma-2", r"gemma-?2(?!\d*b)", overflows_float16=True),
    Family("t5", r"(?<![a-z])(u?m|by|long|code|flan)?t5(?!\d)|switch-transformers", overflows_float16=True),
)
PHI_4_VOCABULARY = 100_000
"""Phi-4 has Phi-3's model type, and three times its vocabulary or more."""


def checked_name(name: Any) -> str:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str):
        raise ValueError(f"expected a model's name, folder or config, not {type(name).__name__}")
    if not text.strip():
        raise ValueError("the model's name is empty")
    if "\0" in text:
        raise ValueError(f"the model's name holds a NUL character: {text!r}")
    return text


def _named_in(text: str) -> Family | None:
    plain = re.sub(r"[\s_]", "-", text.lower())
    found = [(family, len(match[0])) for family in FAMILIES if (match := re.search(family.pattern, plain))]
    # The longest match wins, except that no other name makes float16 safe for a family that overflows it.
    return max(found, key=lambda pair: (pair[0].overflows_float16, pair[1]))[0] if found else None


def _by_name(name: str) -> Family | None:
    """The last part of a path that names a family counts: the folders above it may be about other models."""
    return next(filter(None, map(_named_in, reversed(re.split(r"[/\\]", name)))), None)


def _parts(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A composite model's language model comes first, since that sets the range of its activations."""
    for key in sorted(fields, key=lambda key: key != "text_config"):
        if isinstance(fields[key], Mapping) and "model_type" in fields[key]:
            yield from _parts(fields[key])
    yield fields


def _by_config(fields: Mapping[str, Any], name: str) -> Family | None:
    found = [(family, part) for part in _parts(fields) if (family := _named_in(str(part.get("model_type"))))]
    if not found:
        # A type that Transformers knows says what the model is, whatever its folder is called.
        return None if str(fields.get("model_type")) in CONFIG_MAPPING else _by_name(name)
    family, part = max(found, key=lambda pair: pair[0].overflows_float16)
    vocabulary = part.get("vocab_size")
    is_large = isinstance(vocabulary, int) and vocabulary >= PHI_4_VOCABULARY
    return PHI_4 if family is PHI_3 and (is_large or _by_name(name) is PHI_4) else family


def family_of(name_or_config: Any) -> Family | None:
    """From a config, a local folder's config, or else the name. It never asks the Hub."""
    if isinstance(name_or_config, PreTrainedConfig):
        return _by_config(name_or_config.to_dict(), str(name_or_config.name_or_path))
    if isinstance(name_or_config, Mapping):
        return _by_config(name_or_config, str(name_or_config.get(compat.NAME_OR_PATH_KEY, "")))
    name = checked_name(name_or_config)
    file = os.path.join(name, "config.json") if os.path.isdir(name) else name
    if not (file.endswith(".json") and os.path.isfile(file)):
        return _by_name(name)
    try:
        fields = dict(json.loads(read_text(file)))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is not a model's config: {error}") from None
    return _by_config(fields, name)
