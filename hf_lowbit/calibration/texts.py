"""The user's calibration texts, from a list or a file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hf_lowbit.text.files import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_FIELDS = ("text", "content", "prompt")


def cleaned(texts: Iterable[str]) -> list[str]:
    """Without byte-order marks, carriage returns and blank lines, which depend on the editor and not on the text."""
    lines = (text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").split("\n") for text in texts)
    joined = ("\n".join(line for line in text if line.strip()) for text in lines)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [text.encode(errors="replace").decode() for text in joined if text]


def _text_of(record: Any, where: str) -> str:
    if isinstance(record, str):
        return record
    if isinstance(record, dict):
        for field in TEXT_FIELDS:
            if isinstance(record.get(field), str):
                return str(record[field])
        if isinstance(record.get("messages"), list):
            said = (turn for turn in record["messages"] if not isinstance(turn, dict) or turn.get("content", True))
            return "\n".join(_text_of(turn, where) for turn in said)
        if any(record.get(field, "") is None for field in TEXT_FIELDS):
            return ""
    found = f"the fields {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
    raise ValueError(f'{where} must be a string or an object with "text" or "messages", but has {found}')


def _parses(text: str, kind: type) -> bool:
    try:
        return isinstance(json.loads(text), kind)
    except (ValueError, RecursionError):
        return False


def _json_texts(content: str, path: str) -> list[str]:
    if _parses(content, list):
        return [_text_of(item, f"item {number} of {path}") for number, item in enumerate(json.loads(content), 1)]
    texts = []
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number} of {path} is not JSON: {getattr(error, 'msg', error)}") from None
            texts.append(_text_of(record, f"line {number} of {path}"))
    return texts


def read_texts(path: str) -> list[str]:
    """The records of a JSON Lines file or a JSON array, or any other file as one text."""
    file = Path(path).expanduser()
    if not file.exists():
        raise ValueError(f"calibration must be 'self', a list or a file, and there is no file {path!r}")
    content = read_text(file).replace("\ufeff", "")
    is_json = file.suffix.lower() in JSON_SUFFIXES or _parses(content.lstrip().partition("\n")[0], dict)
    texts = cleaned(_json_texts(content, path) if is_json else [content])
    if not texts:
        raise ValueError(f"the calibration file {path} holds no text")
    return texts
