"""The GGUF container. The gguf package's own reader makes arrays for every token, which takes many seconds."""

import os
import re
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Stored(NamedTuple):
    path: str
    file_bytes: int
    data_start: int
    offset: int
    alignment: int
    shape: tuple[int, ...]
    type_id: int


def split_names(name: str) -> list[str]:
    """Every part of the file, given any one."""
    if (found := PART.fullmatch(name)) is None:
        return [name]
    return [f"{found[1]}-{part:05}-of-{found[2]}.gguf" for part in range(1, max(int(found[2]), 1) + 1)]


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, file.seek(0, os.SEEK_END)
        file.seek(0)

    def take(self, layout: str) -> tuple[Any, ...]:
        if (length := struct.calcsize(f"<{layout}")) > self.size:
            raise struct.error(f"it gives a length of {length:,} bytes, which is past its end")
        return struct.unpack(f"<{layout}", self.file.read(length))

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.take(f"{self.take('Q')[0]}s")[0].decode(errors="replace")
        if kind != ARRAY:
            return self.take(SCALARS[kind])[0]
        kind, count = self.take("IQ")
        return [self.value(kind) for _ in range(count)] if kind == STRING else self.take(f"{count}{SCALARS[kind]}")


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it lists {name!r:.80} twice")
        found[name] = value
    return found


def read_header(file: BinaryIO, path: str) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata, and where each tensor lies."""
    cursor = _Cursor(file)
    if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
        raise ValueError(f"{path} is not a little-endian GGUF file of version 2 or 3")
    try:
        tensor_count, field_count = cursor.take("QQ")
        fields = _by_name((cursor.value(STRING), cursor.value(*cursor.take("I"))) for _ in range(field_count))
        listed = _by_name(
            (cursor.value(STRING), (cursor.take(f"{cursor.take('I')[0]}Q"), *cursor.take("IQ")))
            for _ in range(tensor_count)
        )
        alignment = fields.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its general.alignment is {alignment!r:.80}, which is no power of 2")
    except (struct.error, KeyError, ValueError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}. Download or convert it again.") from None
    start = file.tell() + -file.tell() % alignment
    return fields, {
        name: Stored(path, cursor.size, start, offset, alignment, sizes[::-1], kind)
        for name, (sizes, kind, offset) in listed.items()
    }
