import json

import pytest

from hf_lowbit.methods.calibration.texts import read_texts

TEXT = "Première ligne\n    indented \u2028 line\nlast"
RECORDS = ["one\ntwo", "drei ü"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in RECORDS)


def written(tmp_path, content, name="texts.txt", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return str(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n", "\r\n \t\r\n", " \n"])
def test_marks_line_endings_and_blank_lines_change_nothing(tmp_path, encoding, newline):
    assert read_texts(written(tmp_path, f"\n{TEXT}\n".replace("\n", newline), encoding=encoding)) == [TEXT]
    assert read_texts(written(tmp_path, f"\n{LINES}".replace("\n", newline), "a.jsonl", encoding)) == RECORDS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LINES),
        ("a.jsonl", '{"prompt": "one", "completion": [{"role": "assistant", "content": "two"}]}\n"drei ü"'),
        ("a.jsonl", '{"messages": [{"content": [{"type": "image"}, {"text": "one"}, {"text": "two"}]}]}\n"drei ü"'),
        ("a.jsonl", '{"response": "two", "context": "one", "category": "open qa"}\n{"Text": "drei ü"}'),
        ("a.jsonl", '{"question": "one", "answer": "two"}\n{"conversations": [{"from": "human", "value": "drei ü"}]}'),
        ("a.jsonl", '{"messages": [{"content": [{"type": "tool_use", "input": {"a": 1}}]}]}\n' + LINES),
        ("a.ndjson", LINES + '{"text": null}'),
        ("a.JSONL", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps([{"content": text} for text in RECORDS], indent=2)),
        ("a.jsonl", '{"messages": [{"content": "one"}, {"content": null}, {"content": "two"}]}\n{"prompt": "drei ü"}'),
    ],
)
def test_the_usual_json_forms(tmp_path, name, content):
    assert read_texts(written(tmp_path, content, name)) == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", "\ufeff \r\n\r\n", "holds no text"),
        ("a.jsonl", '{"text": " "}', "holds no text"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a mark"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', r"line 3 of .*a\.jsonl is not JSON"),
        ("a.json", '\n[\n"a",\n"b",\n"c",]', r"a\.json is not valid JSON: .*line 5"),
        ("a.json", '{\n"text": "a"\n"id": 1\n}', r"a\.json is not valid JSON: .*line 3"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', r"line 2 of .* has the fields \['body'\]"),
        ("a.jsonl", '{"prompt": "a", "reply": "b c"}', r"line 1 of .* text in 'reply'"),
        ("a.json", "[1]", "item 1 of"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_texts(written(tmp_path, content, name))


def test_no_break_spaces_are_spaces(tmp_path):
    assert read_texts(written(tmp_path, TEXT.replace(" ", "\xa0"))) == [TEXT]


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(ValueError, match=r"must be 'self'.* no file 'Self'"):
        read_texts("Self")
    with pytest.raises(ValueError, match="cannot read"):
        read_texts(str(tmp_path))
