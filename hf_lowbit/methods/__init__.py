"""Float weight to packed weight."""

from hf_lowbit.methods.data_free import quantize_weight

__all__ = ["quantize_weight"]
