"""Finds the weights that are too small or too large for the 16-bit numbers that a packed layer works with."""

import torch

from hf_lowbit.formats.weight import PackedWeight, dequantize

SMALLEST_SOUND_SCALE = 2.0**-16
"""float16 has few digits left down here, and the lowest ones are taken."""
ORDINARY_SHARE = 0.9
"""Of rows. Real layers have many dead ones, and a few that outweigh the rest."""
USUAL_ERROR = 2.2
"""The most that is usual of a relative error, times the number of levels."""
SAMPLED_TILES = 64


def underflow(packed: PackedWeight, weight: torch.Tensor) -> str | None:
    """Why one matrix is packed far worse than its width allows, if its scales are too small to be stored well."""
    scheme = packed.scheme
    groups = packed.data[:: -(-scheme.tiles // SAMPLED_TILES)].unflatten(1, (scheme.groups, -1))
    scales = groups[..., : scheme.head_bytes].contiguous().view(torch.float16).abs()
    if (scales >= SMALLEST_SOUND_SCALE).float().mean() > 1 - ORDINARY_SHARE:
        return None
    sizes, errors = torch.empty(2, scheme.out_features, dtype=torch.float64, device="cpu")
    for rows, strip in packed.strips():
        values = weight[rows].cpu().double()
        sizes[rows], errors[rows] = values.norm(dim=1), (dequantize(strip).cpu() - values).norm(dim=1)
    if not sizes.any():
        return None
    ordinary = sizes <= sizes[sizes > 0].quantile(ORDINARY_SHARE, interpolation="lower")
    error = float(errors[ordinary].norm() / sizes[ordinary].norm())
    if error <= USUAL_ERROR / 2**scheme.bits:
        return None
    cause = "for portable=True" if scheme.portable else f"beside its largest, {float(weight.abs().max()):.3g}"
    return f"most of its values are too small {cause}, and would be off by {error:.0%}"


def overflow(packed: PackedWeight, weight: torch.Tensor, dtype: torch.dtype) -> str | None:
    """Why one matrix cannot be read in `dtype`, if rounding takes a value past that dtype's largest."""
    if dtype != torch.float16:
        return None
    largest = float(torch.stack(torch.aminmax(weight)).abs().max())
    # A weight that is past it already would be infinite in the float model too, and our matmuls can still use it.
    if not 0.25 <= largest / torch.finfo(dtype).max <= 1 or dequantize(packed, dtype).isfinite().all():
        return None
    return f"it holds {largest:.3g}, which once rounded overflows float16 (bfloat16 and float32 have room)"
