"""The portable code: plain signed integers times a scale, with no input transform, as other runtimes read them."""

from hf_lowbit.formats.grid import ScaledCode
from hf_lowbit.formats.scheme import register


class Symmetric(ScaledCode):
    name = "symmetric"
    description = "Symmetric integers with one scale a group, and no transform of the input."


register(Symmetric())
