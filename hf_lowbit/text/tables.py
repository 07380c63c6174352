"""Rows of text in aligned columns."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], *, figures_from: int | None = None) -> str:
    """Columns are flush left, except that those from `figures_from` on are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ["<" if figures_from is None or index < figures_from else ">" for index in range(len(widths))]
    line = "  ".join(f"{{:{side}{width or ''}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(line.format(*row).rstrip() for row in rows)
