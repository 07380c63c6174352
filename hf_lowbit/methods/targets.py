"""The weights to pack and their schemes: what planning decides, and a method carries out."""

import dataclasses
from typing import NamedTuple

from hf_lowbit.formats.scheme import WIDTHS, Scheme


class Target(NamedTuple):
    """One weight to pack."""

    scheme: Scheme
    names: tuple[str, ...]
    """Every parameter name that it goes by, the stored one first."""
    is_embedding: bool = False
    """A token embedding or an output head."""
    pinned: bool = False
    """The user chose this layer's width, so a size budget leaves it alone."""
    least_bits: int = min(WIDTHS)
    """Below which a size budget does not take it."""

    @property
    def is_tower(self) -> bool:
        """Part of the vision tower or connector of a model that writes text."""
        return self.least_bits > min(WIDTHS)


@dataclasses.dataclass
class Assignment:
    targets: dict[str, Target]
    """By stored name."""
    kept_in_float: dict[str, str]
    """The reason, by name."""
