"""The default method, which needs no data: column scales, a block rotation and a searched grid."""

import math
from types import ModuleType

import torch

from hf_lowbit.backends.native.huge_pages import on_huge_pages
from hf_lowbit.formats.grid import zero_rule
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.weight import PackedWeight, column_factors
from hf_lowbit.methods import columns, grid, table


def search_for(scheme: Scheme) -> ModuleType:
    """The module with `round_into`, for a whole matrix, and `round_group`, for one step of GPTQ."""
    return grid if scheme.rules.is_uniform else table


def largest_magnitude(weight: torch.Tensor, scheme: Scheme) -> float:
    """The weight's top magnitude. Raises `ValueError` if the scheme cannot hold it."""
    low, high = (float(value) for value in torch.aminmax(weight))
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("the weight holds NaN or infinite values")
    largest = max(-low, high)
    limit = grid.LARGEST_SCALE * zero_rule(scheme)[0] if scheme.portable else 1e36
    if largest > limit:
        raise ValueError(f"the weight holds {largest:.3g}, and this scheme reaches only {limit:.3g}")
    return largest


@torch.no_grad()
def quantize_weight(weight: torch.Tensor, scheme: Scheme) -> PackedWeight:
    """Packs a float weight of `scheme.shape` on its own device. Only a transposed matrix is copied."""
    if not weight.is_floating_point() or weight.shape != scheme.shape:
        raise ValueError(f"expected a float weight of shape {scheme.shape}, not {weight.dtype} {tuple(weight.shape)}")
    packed = PackedWeight.empty(scheme, weight.device)
    if weight.is_cpu:
        packed = packed._replace(data=on_huge_pages(packed.data))
    with torch.autocast(weight.device.type, enabled=False):
        for target, matrix in zip(packed.matrices(), weight if scheme.experts else [weight], strict=True):
            matrix = matrix.contiguous()
            largest = largest_magnitude(matrix, scheme)
            if (factors := column_factors(target)) is not None:
                factors.copy_(columns.finish(matrix, columns.balance(matrix, largest)))
            search_for(scheme).round_into(target, matrix)
    return packed
