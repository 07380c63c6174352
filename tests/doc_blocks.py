"""The examples on a page of Markdown.

A comment right before a block marks it: `<!-- not run: REASON -->`, or `<!-- slow: REASON -->` for `make test-slow`.
"""

import dataclasses
import re
import subprocess
from pathlib import Path

from markdown_it import MarkdownIt

SHELLS = ("sh", "bash", "console")
DATA = ("", "text", "json", "yaml")


@dataclasses.dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str
    mark: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def code(self):
        """Tracebacks give the page's own lines."""
        return compile("\n" * self.line + self.text, self.page, "exec")

    def commands(self):
        lines = self.text.replace("\\\n", "").splitlines()
        if self.language == "console":
            lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return [words for line in lines if (words := split_words(line))]


def split_words(line):
    """As the shell splits them, braces and all. In an array, a pipe or a redirection is an error, and is not lost."""
    script = f'words=({line}\n); for word in "${{words[@]}}"; do printf "%s\\0" "$word"; done'
    return subprocess.run(["bash", "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout.split("\0")[:-1]


def blocks_of(page):
    blocks, comment = [], ""
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.type == "fence" and token.info not in DATA:
            mark = re.fullmatch(r"<!-- (not run|slow): \S.* -->", comment)
            block = Block(page, token.map[0] + 1, token.info, token.content, mark and mark[1])
            assert block.language in ("python", *SHELLS), f"{block} is in an unknown language, {block.language}"
            assert mark or not comment, f"{block} has an unknown mark, or one with no reason: {comment}"
            blocks.append(block)
        comment = token.content.strip() if token.type == "html_block" else ""
    return blocks
