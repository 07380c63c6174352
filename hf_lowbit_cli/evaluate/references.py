"""What was said in each clip of a folder."""

import csv
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_lowbit.text.files import read_text
from hf_lowbit_cli.evaluate.transcription import AUDIO_SUFFIXES, audio_files

TABLES = ("transcripts.tsv", "transcripts.csv", "metadata.tsv", "metadata.csv")
CLIP_COLUMNS = ("file_name", "file", "path", "id")
TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")
DELIMITERS = "\t,;|"


def _records(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The cells of each row, after the count of the lines before it."""

    def read(quoted: bool) -> list[tuple[int, list[str]]]:
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        starts = iter(lambda: reader.line_num, None)
        return [(start, [cell.strip() for cell in cells]) for start, cells in zip(starts, reader, strict=False)]

    try:
        return read(quoted=True)
    except csv.Error:
        # Files with tabs are often written with no quoting, so a text may well open with a quotation mark.
        return read(quoted=False)


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of the line that names the columns, its delimiter, and the names."""
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            names = [cell.lower().replace(" ", "_") for cell in _records([line], delimiter)[0][1]]
            if set(names) & set(CLIP_COLUMNS) and set(names) & set(TEXT_COLUMNS):
                return number, delimiter, names
    raise ValueError(
        f"{path} needs a header with a column for the clip ({', '.join(CLIP_COLUMNS)}) "
        f"and one for the words ({', '.join(TEXT_COLUMNS)})"
    )


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """The line number, clip and text of each row."""
    lines = [f"{line}\n" for line in read_text(path).split("\n")]
    header, delimiter, names = _header(path, lines)
    clip, text = (next(names.index(n) for n in known if n in names) for known in (CLIP_COLUMNS, TEXT_COLUMNS))
    for offset, cells in _records(lines[header:], delimiter):
        number = header + offset + 1
        if not any(cells) or lines[number - 1] == lines[header - 1] or lines[number - 1].startswith("#"):
            continue
        # Surplus cells are harmless only if no words can have spilled into the columns after the text.
        if len(cells) <= max(clip, text) or (len(cells) > len(names) and any(cells[max(clip, text) + 1 :])):
            raise ValueError(f"{path}, line {number}: {len(cells)} fields under a header of {len(names)}")
        yield number, cells[clip], cells[text]


def _without_suffix(name: str) -> str:
    path = Path(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return (path.with_suffix("") if path.suffix.lower() in AUDIO_SUFFIXES else path).as_posix()


def _from_table(table: Path, clips: list[Path]) -> dict[Path, str]:
    by_name: dict[str, list[Path]] = {}
    for clip in clips:
        for name in {_without_suffix(clip.name), _without_suffix(str(clip.relative_to(table.parent)))}:
            by_name.setdefault(name, []).append(clip)
    texts: dict[Path, str] = {}
    for number, name, text in _rows(table):
        found = by_name.get(_without_suffix(name), [])
        if len(found) != 1:
            raise ValueError(f"{table}, line {number}: {len(found) or 'no'} audio files are named {name!r}")
        if texts.setdefault(found[0], text) != text:
            raise ValueError(f"{table}, line {number}: {name!r} already has another text")
    return texts


def read_references(folder: str | Path) -> dict[Path, str]:
    """Each clip's text, from a table in the folder or from a `.txt` file beside the clip."""
    clips = audio_files(folder)
    files = {path.name.lower(): path for path in sorted(Path(folder).glob("*")) if path.is_file()}
    table = next((files[name] for name in TABLES if name in files), None)
    if table is None:
        beside = {path.with_suffix(""): path for path in sorted(Path(folder).rglob("*.[tT][xX][tT]"))}
        texts = {clip: read_text(path) for clip in clips if (path := beside.get(clip.with_suffix("")))}
    else:
        try:
            texts = _from_table(table, clips)
        except csv.Error as error:
            raise ValueError(f"{table} cannot be read as a table: {error}") from None
    for clip in clips:
        if clip not in texts:
            remedy = f"add it to {table}" if table else f"add {clip.stem}.txt, or a {TABLES[0]} with id and text"
            raise ValueError(f"{clip} has no transcript; {remedy}")
    return {clip: " ".join(texts[clip].split()) for clip in clips}
