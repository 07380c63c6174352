"""The one kind of layout that the kernels read beside the stored one."""

from abc import abstractmethod
from typing import NamedTuple

from hf_lowbit.backends.layouts import Layout
from hf_lowbit.formats.scheme import Scheme


class Strides(NamedTuple):
    row_words: int
    """The 32-bit words of one row's codes."""
    scales_start: int
    """In float16 values."""
    groups: int
    scale_to_zero: int
    """From a scale to its zero point, in float16 values."""


class RowMajor(Layout):
    """Each row's codes in turn, with the even ones of every eight before the odd ones, then scales, then zeros."""

    @abstractmethod
    def strides(self, scheme: Scheme) -> Strides: ...
