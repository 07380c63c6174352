"""The user's calibration texts, from a list or a file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hf_lowbit.text.documents import plain_name
from hf_lowbit.text.files import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WHOLE_FIELDS = ("text", "content", "messages", "conversations", "value")
"""The first of these that a record fills is all its text."""
QUESTION_FIELDS = ("system", "instruction", "context", "prompt", "question", "input")
ANSWER_FIELDS = ("completion", "response", "answer", "output", "chosen")
DEEPEST = 8


def cleaned(texts: Iterable[str]) -> list[str]:
    """Without what depends on the editor: byte-order marks, line endings, blank lines, trailing and no-break spaces."""
    lines = (text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").split("\n") for text in texts)
    joined = ("\n".join(line.rstrip().replace("\xa0", " ") for line in text if line.strip()) for text in lines)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [text.encode(errors="replace").decode() for text in joined if text]


def _parts(record: dict[str, Any], where: str) -> list[Any] | None:
    """The fields that hold a record's text, in the order of reading."""
    fields = {plain_name(key): value for key, value in record.items()}
    known = WHOLE_FIELDS + QUESTION_FIELDS + ANSWER_FIELDS
    whole, questions, answers = (
        [fields[name] for name in names if fields.get(name)] for names in (WHOLE_FIELDS, QUESTION_FIELDS, ANSWER_FIELDS)
    )
    if whole:
        return whole[:1]
    # Names and ids have no spaces.
    others = [
        name for name, value in fields.items() if name not in known and isinstance(value, str) and value.split()[1:]
    ]
    if others and bool(questions) != bool(answers):
        raise ValueError(
            f'{where} has half of a question and its answer, and text in {others[0]!r}. Name that field "prompt" '
            'or "completion", or remove it.'
        )
    return questions + answers if fields.keys() & {*known, "role"} else None


def _text_of(record: Any, where: str, depth: int = 0) -> str:
    """Of a record, or of a field in it: a string, a chat's turns, or a turn's parts."""
    if isinstance(record, str) or (depth and (record is None or isinstance(record, int | float))):
        return "" if record is None else str(record)
    parts = record if depth and isinstance(record, list) else None
    if isinstance(record, dict):
        # An image, a sound or a call of a tool has no text.
        is_attachment = depth and record.get("type", "text") != "text" and not record.keys() & {*WHOLE_FIELDS}
        parts = [] if is_attachment else _parts(record, where)
    if parts is None or depth > DEEPEST:
        found = f"the fields {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
        raise ValueError(f'{where} must be a string or an object with "text", "messages" or "prompt", but has {found}')
    return "\n".join(filter(None, (_text_of(part, where, depth + 1) for part in parts)))


def _parses(text: str, kind: type) -> bool:
    try:
        return isinstance(json.loads(text), kind)
    except (ValueError, RecursionError):
        return False


def _json_texts(content: str, path: str) -> list[str]:
    first_line = content.strip().partition("\n")[0].strip()
    if first_line.startswith("[") or first_line == "{":
        try:
            whole = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        items = whole if isinstance(whole, list) else [whole]
        return [_text_of(item, f"item {number} of {path}") for number, item in enumerate(items, 1)]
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
