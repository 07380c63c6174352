"""Byte counts as people write them."""

import re

_SIZE = re.compile(r"\+?((?:\d+(?:\.\d*)?|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?")
LARGEST_SIZE = 2**63


def parse_size(size: object, what: str = "size") -> int:
    """Bytes from a number or from text such as `700MB`, `8 GiB` or `7.5g`. `GB` and `g` are 10^9, `GiB` 2^30."""
    amount = 0.0
    if isinstance(size, int | float) and not isinstance(size, bool):
        amount = size
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, binary = match.groups()
        amount = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    elif isinstance(size, str) and re.search(r"\d,\d", size):
        raise ValueError(f"{what} is ambiguous as {size!r}: write a decimal point, and no thousands separator")
    if not 1 <= amount < LARGEST_SIZE:
        raise ValueError(
            f"{what} must be a positive number of bytes or a size such as '700MB' or '8 GiB', not {size!r}"
        )
    return round(amount)


def format_size(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{2 if size > 2**20 else 1}f} {unit}"
    return f"{count:.0f} B"
