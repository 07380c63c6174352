"""Layouts that back ends keep a weight in, in place of the stored bytes."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.weight import STORED, PackedWeight


class Strides(NamedTuple):
    row_words: int
    """The 32-bit words of one row's codes."""
    scales_start: int
    """In float16 values."""
    groups: int
    scale_to_zero: int
    """From a scale to its zero point, in float16 values."""


class Layout(ABC):
    """The same codes and scales in row-major order. A `PackedWeight` names the layout that its data has.

    Each row's codes come in turn, with the even ones of every eight before the odd ones, then scales, then zero points.
    """

    name: str

    @abstractmethod
    def data_shape(self, scheme: Scheme) -> tuple[int, ...]: ...

    @abstractmethod
    def strides(self, scheme: Scheme) -> Strides: ...

    @abstractmethod
    def repack(self, weight: PackedWeight) -> PackedWeight:
        """From the stored bytes of one matrix."""

    @abstractmethod
    def restore(self, weight: PackedWeight, device: torch.device) -> PackedWeight:
        """The exact inverse of `repack`, with the data on `device`."""


LAYOUTS: dict[str, Layout] = {}


def check_in_layout(weight: PackedWeight) -> None:
    """`PackedWeight.check` for a weight in any layout."""
    weight.check(None if weight.layout == STORED else LAYOUTS[weight.layout].data_shape(weight.scheme))


def stored(weight: PackedWeight, device: torch.device | None = None) -> PackedWeight:
    """The weight with its stored bytes, which is the weight itself unless it is repacked.

    Restored data is put on `device`, if one is given.
    """
    if weight.layout == STORED:
        return weight
    check_in_layout(weight)
    return LAYOUTS[weight.layout].restore(weight, device or weight.data.device)
