"""The calibrated method: each rounding error is made up for in the columns that are not rounded yet.

The idea is GPTQ's (Frantar et al. 2022), in the form that QuIP (Chee et al. 2023) gives it. With the inputs'
Gram matrix as `L L^T`, the output error is `|E L|^2` for a weight error `E`. Column `k` of `E L` depends only on
the columns from `k` on, so going from the last column to the first settles one term at a time.
"""

import torch
from torch.nn.functional import pad

from hf_lowbit.formats.grid import zero_points
from hf_lowbit.formats.scheme import BLOCK, TILE_ROWS, Scheme
from hf_lowbit.formats.tiles import pack
from hf_lowbit.formats.weight import PackedWeight, column_factors, transform_input
from hf_lowbit.methods import columns, grid, trellis
from hf_lowbit.methods.data_free import largest_magnitude, transform_weight
from hf_lowbit.methods.statistics import InputStatistics

FEWEST_ROWS = 64
DAMPING = 0.1
DAMPING_FOR_FEW_ROWS = 0.9
"""Times `sqrt(in / rows)`, which is how far a sample's eigenvalues stray from the true ones."""
WEIGHTS_AT_ONCE = 1 << 22
GPU_WEIGHTS_AT_ONCE = 1 << 28
"""Each strip of rows repeats every launch, so on a GPU only an output head is cut up."""
GRAM_STRIP = 256


class UnusableStatistics(ArithmeticError):
    """The inputs say too little about the layer. The message says how."""


def _transformed_gram(statistics: InputStatistics, target: PackedWeight, overwrite: bool) -> torch.Tensor:
    """The Gram matrix of the scaled and rotated inputs, damped. It can be the largest tensor in memory."""
    scheme, gram = target.scheme, statistics.gram
    width, spare = scheme.in_features, scheme.padded_in - scheme.in_features
    factors = column_factors(target)
    scale = torch.ones_like(gram[0]) if factors is None else factors.float()
    # Weights of any magnitude give factors whose squares stay in range once divided by their largest.
    unit = scale.abs().max()
    power = (gram.diagonal() * (scale / unit).square()).mean()
    if not (power.isfinite() and power > 0):
        raise UnusableStatistics("the inputs were not finite")
    damping = DAMPING + DAMPING_FOR_FEW_ROWS * (width / statistics.rows) ** 0.5
    gram = gram if overwrite and not spare else pad(gram, (0, spare, 0, spare))
    # Half shrinks each input towards its own power and half towards the mean, which also covers unseen inputs.
    gram.diagonal().mul_(1 + damping / 2)
    for side in (gram, gram.T):
        for strip in side.split(GRAM_STRIP):
            strip.copy_(transform_input(strip[:, :width] / unit, target))
    gram.div_(power).diagonal().add_(damping / 2)
    return gram


def _factorize(gram: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """An order of the columns that keeps groups whole, and in `gram`'s memory the Cholesky factor in that order."""
    # The strongest inputs go last, so they are rounded first, while most columns can still make up for them.
    together = BLOCK if scheme.code == "trellis" else 1
    power = gram.diagonal().reshape(scheme.groups, -1, together).mean(2)
    places = torch.arange(scheme.padded_in, device=gram.device).view(scheme.groups, -1, together)
    in_groups = places.take_along_dim(power.argsort(dim=1, stable=True)[..., None], 1)
    order = in_groups[power.mean(1).argsort(stable=True)].flatten()
    for side in (gram, gram.T):
        for strip in side.split(GRAM_STRIP):
            strip.copy_(strip[:, order])
    # LAPACK works on columns, so the transpose of the symmetric matrix is factorized without a copy.
    lower, failed = gram.T, torch.empty((), dtype=torch.int32, device=gram.device)
    torch.linalg.cholesky_ex(lower, out=(lower, failed))
    if failed:
        raise UnusableStatistics("the inputs gave a singular matrix")
    return order, lower


def _codes_with_feedback(wanted: torch.Tensor, lower: torch.Tensor, top: int) -> torch.Tensor:
    """Integers for `wanted [group_size, n]`, which is in grid steps, from the last of a group to the first."""
    shares = (lower / lower.diagonal()).T.contiguous()
    codes, errors = wanted.clone(), torch.empty_like(wanted)
    for stop in range(len(wanted), 0, -BLOCK):
        codes[stop - BLOCK : stop].addmm_(shares[stop - BLOCK : stop, stop:], errors[stop:])
        for index in reversed(range(stop - BLOCK, stop)):
            code = codes[index].addmv_(errors[index + 1 : stop].T, shares[index, index + 1 : stop])
            torch.sub(wanted[index], code.round_().clamp_(0, top), out=errors[index])
    return codes


def _round_group(values: torch.Tensor, lower: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """The codes `[group_size, rows]` and scales `[rows]` for one group of each row, and the values they stand for."""
    scales, top = grid.search(values.T.contiguous(), scheme), 2**scheme.bits - 1
    step, zero = scales.float(), zero_points(scales, scheme)
    wanted = torch.addcmul(zero, values, torch.where(step == 0, 0.0, step.reciprocal()))
    # The search picked a grid that happens to suit plain rounding, which therefore often wins within the group.
    plain, fed_back = wanted.round().clamp_(0, top), _codes_with_feedback(wanted, lower, top)
    plain_loss, loss = ((lower.T @ (codes - wanted)).square_().sum(0) for codes in (plain, fed_back))
    codes = torch.where(loss < plain_loss, fed_back, plain)
    return codes, scales, (codes - zero).mul_(step)


def _round_rows(target: PackedWeight, weight: torch.Tensor, order: torch.Tensor, lower: torch.Tensor) -> None:
    scheme, size = target.scheme, target.scheme.group_size
    round_group = trellis.round_group if scheme.code == "trellis" else _round_group
    # By column, in `order`: the weights still to round, followed by the errors of those that are.
    work = lower.new_empty(scheme.padded_in, scheme.out_features)
    for rows, strip in target.strips():
        work[:, rows] = transform_weight(weight[rows], strip).T[order]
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
            factors.copy_(columns.finish(weight, columns.for_inputs(weight, largest, statistics.gram.diagonal())))
        order, lower = _factorize(_transformed_gram(statistics, packed, overwrite), scheme)
        at_once = WEIGHTS_AT_ONCE if weight.is_cpu else GPU_WEIGHTS_AT_ONCE
        tiles = max(1, at_once // (TILE_ROWS * scheme.padded_in))
        for rows, data in zip(weight.split(tiles * TILE_ROWS), packed.data.split(tiles), strict=True):
            _round_rows(PackedWeight(scheme._replace(out_features=len(rows)), data, packed.columns), rows, order, lower)
    return packed
