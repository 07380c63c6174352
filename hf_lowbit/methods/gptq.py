"""GPTQ, the calibrated method: each rounding error is made up for in the columns that are not rounded yet.

The idea is GPTQ's (Frantar et al. 2022), in the form that QuIP (Chee et al. 2023) gives it. With the inputs'
Hessian as `L L^T`, the output error is `|E L|^2` for a weight error `E`. Column `k` of `E L` depends only on
the columns from `k` on, so going from the last column to the first settles one term at a time.
"""

import torch
from torch.nn.functional import pad

from hf_lowbit.formats.scheme import TILE_ROWS, Scheme
from hf_lowbit.formats.tiles import pack
from hf_lowbit.formats.weight import PackedWeight, column_factors, transform_input
from hf_lowbit.methods import columns
from hf_lowbit.methods.data_free import largest_magnitude, search_for
from hf_lowbit.methods.statistics import InputStatistics

FEWEST_ROWS = 64
DAMPING = 0.1
DAMPING_FOR_FEW_ROWS = 0.9
"""Times `sqrt(in / rows)`, which is how far a sample's eigenvalues stray from the true ones."""
WEIGHTS_AT_ONCE = 1 << 22
GPU_WEIGHTS_AT_ONCE = 1 << 28
"""Each strip of rows repeats every launch, so on a GPU only an output head is cut up."""
HESSIAN_STRIP = 256


class UnusableStatistics(ArithmeticError):
    """The inputs say too little about the layer. The message says how."""


def _transformed_hessian(statistics: InputStatistics, target: PackedWeight, overwrite: bool) -> torch.Tensor:
    """The Hessian of the scaled and rotated inputs, damped. It can be the largest tensor in memory."""
    scheme, hessian = target.scheme, statistics.hessian
    width, spare = scheme.in_features, scheme.padded_in - scheme.in_features
    factors = column_factors(target)
    scale = torch.ones_like(hessian[0]) if factors is None else factors.float()
    # Weights of any magnitude give factors whose squares stay in range once divided by their largest.
    unit = scale.abs().max()
    power = (hessian.diagonal() * (scale / unit).square()).mean()
    if not (power.isfinite() and power > 0):
        raise UnusableStatistics("the inputs were not finite")
    damping = DAMPING + DAMPING_FOR_FEW_ROWS * (width / statistics.rows) ** 0.5
    hessian = hessian if overwrite and not spare else pad(hessian, (0, spare, 0, spare))
    # Half shrinks each input towards its own power and half towards the mean, which also covers unseen inputs.
    hessian.diagonal().mul_(1 + damping / 2)
    for side in (hessian, hessian.T):
        for strip in side.split(HESSIAN_STRIP):
            strip.copy_(transform_input(strip[:, :width] / unit, target))
    hessian.div_(power).diagonal().add_(damping / 2)
    return hessian


def _factorize(hessian: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """An order of the columns that keeps groups whole, and in `hessian`'s memory the Cholesky factor in that order."""
    # The strongest inputs go last, so they are rounded first, while most columns can still make up for them.
    together = scheme.rules.search_columns
    power = hessian.diagonal().reshape(scheme.groups, -1, together).mean(2)
    places = torch.arange(scheme.padded_in, device=hessian.device).view(scheme.groups, -1, together)
    in_groups = places.take_along_dim(power.argsort(dim=1, stable=True)[..., None], 1)
    order = in_groups[power.mean(1).argsort(stable=True)].flatten()
    for side in (hessian, hessian.T):
        for strip in side.split(HESSIAN_STRIP):
            strip.copy_(strip[:, order])
    # LAPACK works on columns, so the transpose of the symmetric matrix is factorized without a copy.
    lower, failed = hessian.T, torch.empty((), dtype=torch.int32, device=hessian.device)
    torch.linalg.cholesky_ex(lower, out=(lower, failed))
    if failed:
        raise UnusableStatistics("the inputs gave a singular matrix")
    return order, lower


def _round_rows(target: PackedWeight, weight: torch.Tensor, order: torch.Tensor, lower: torch.Tensor) -> None:
    scheme, size = target.scheme, target.scheme.group_size
    round_group = search_for(scheme).round_group
    # By column, in `order`: the weights still to round, followed by the errors of those that are.
    work = lower.new_empty(scheme.padded_in, scheme.out_features)
    for rows, strip in target.strips():
        work[:, rows] = columns.transform_weight(weight[rows], strip).T[order]
    codes = torch.empty_like(work, dtype=torch.uint8)
    scales = work.new_empty(scheme.groups, scheme.out_features, dtype=torch.float16)
    for place, group in reversed(list(enumerate((order[::size] // size).tolist()))):
        here, later = slice(place * size, (place + 1) * size), slice((place + 1) * size, None)
        owed = torch.linalg.solve_triangular(lower[here, here].T, lower[later, here].T @ work[later], upper=True)
        chosen, scales[group], rounded = round_group(work[here] + owed, lower[here, here], scheme)
        codes[order[here]] = chosen.to(torch.uint8)
        work[here] -= rounded
    for rows, strip in target.strips():
        strip.data.copy_(pack(codes[:, rows].T.contiguous(), scales[:, rows].T.contiguous(), strip.scheme))


@torch.no_grad()
def quantize_gptq(
    weight: torch.Tensor, scheme: Scheme, statistics: InputStatistics, *, overwrite: bool = False
) -> PackedWeight:
    """Packs one float matrix for the inputs it will meet. `overwrite` lets it work in the statistics' memory."""
    if statistics.rows < FEWEST_ROWS:
        raise UnusableStatistics(f"fewer than {FEWEST_ROWS} tokens came")
    weight, packed = weight.contiguous(), PackedWeight.empty(scheme, weight.device)
    with torch.autocast(weight.device.type, enabled=False):
        largest = largest_magnitude(weight, scheme)
        if (factors := column_factors(packed)) is not None:
            factors.copy_(columns.finish(weight, columns.for_inputs(weight, largest, statistics.hessian.diagonal())))
        order, lower = _factorize(_transformed_hessian(statistics, packed, overwrite), scheme)
        at_once = WEIGHTS_AT_ONCE if weight.is_cpu else GPU_WEIGHTS_AT_ONCE
        tiles = max(1, at_once // (TILE_ROWS * scheme.padded_in))
        for rows, data in zip(weight.split(tiles * TILE_ROWS), packed.data.split(tiles), strict=True):
            _round_rows(PackedWeight(scheme._replace(out_features=len(rows)), data, packed.columns), rows, order, lower)
    return packed
