"""A scheme as integers, which is how a checkpoint stores it and how an operator takes it."""

from collections.abc import Sequence

from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.pickles import pickled_by_name

FORMAT_VERSION = 1
VERSION_1_FIELDS = ("bits", "group_size", "rotation", "out_features", "in_features", "experts")
"""Frozen: files hold them in this order, whatever fields a `Scheme` has."""


def version_1_code(rotation: int) -> str:
    """Version 1 names no code."""
    return "grid" if rotation else "symmetric"


def descriptor_of(scheme: Scheme) -> list[int]:
    return [getattr(scheme, field) for field in VERSION_1_FIELDS]


@pickled_by_name
def scheme_from_descriptor(descriptor: Sequence[int]) -> Scheme:
    """Unchecked."""
    bits, group_size, rotation, out_features, in_features, experts = descriptor
    return Scheme(bits, group_size, rotation, out_features, in_features, experts, version_1_code(rotation))
