"""Help with a misspelt name."""

import difflib
from collections.abc import Iterable


def nearest_name(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    return "".join(f"; did you mean {match!r}?" for match in difflib.get_close_matches(name, list(known), 1, 0.5))
