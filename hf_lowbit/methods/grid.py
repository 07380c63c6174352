"""The search for a uniform code: each group's scale and zero point that leave the least squared error."""

import functools
import math

import torch

from hf_lowbit.backends import native
from hf_lowbit.formats.grid import ZERO_BITS, zero_points, zero_rule
from hf_lowbit.formats.scheme import BLOCK, Scheme
from hf_lowbit.formats.tiles import pack
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.methods.columns import transform_weight

LARGEST_OFFSET = 2**ZERO_BITS - 1
LARGEST_SCALE = 63488.0
"""Leaves room below float16's infinity for rounding and for the zero point's bits."""
PORTABLE_SPARE_BITS = 3
"""Portable scales clear these, so they are exact in bfloat16 too and survive export unchanged."""
POSITIVE_SCALES_FROM_BITS = 8
"""Not every kernel of other runtimes takes a negative scale, and at this width the sign gains under 1%."""
GPU_TRIALS_AT_ONCE = 1 << 25
"""Weights times candidates. A GPU is bound by its launches, and a CPU, which takes one candidate, by its cache."""


@functools.cache
def candidates(bits: int, group_size: int, portable: bool) -> tuple[tuple[float, float], ...]:
    """Pairs to try, in grid steps: how much of the group's range to clip, and how far to shift the zero point."""
    most_clipped = 1.3 + 0.6 * math.log2(group_size / BLOCK) * min(1.0, 2**bits / 16)
    if portable:
        return tuple((most_clipped - index * (most_clipped + 2.5) / 15, 0.0) for index in range(16))
    # Candidates closer together than a stored scale or zero point can tell apart would be tried twice.
    clip_step = max((most_clipped + 0.3) / 5, (2**bits - 1) * 0.02)
    shift_step = max(0.125, 2**bits / 128)
    clips, shifts = (range(-1, 5), range(-2, 3)) if bits <= 5 else (range(-2, 2), range(-1, 2))
    return tuple((clip * clip_step, shift * shift_step) for clip in clips for shift in shifts)


@functools.cache
def _trials(bits: int, group_size: int, portable: bool, device: torch.device) -> torch.Tensor:
    """`[candidates, 3, 1]`: each one's clip and shift, and the share of the range that it keeps."""
    rows = [(clip, shift, 1 - clip / (2**bits - 1)) for clip, shift in candidates(bits, group_size, portable)]
    return torch.tensor(rows, dtype=torch.float32, device=device)[..., None]


def _affine_scales(
    low: torch.Tensor, high: torch.Tensor, kept: torch.Tensor, shift: torch.Tensor, scheme: Scheme
) -> torch.Tensor:
    levels, (_, zero_step) = 2**scheme.bits - 1, zero_rule(scheme)
    # The zero point moves only so far from the middle, so a lopsided group needs a wider step.
    reach = levels / 2 + LARGEST_OFFSET * zero_step
    step = (torch.maximum((high - low) / levels, torch.maximum(high, -low) / reach) * kept).clamp(max=LARGEST_SCALE)
    offset = shift - (high + low) / (2 * step.clamp(min=1e-30))
    low_bits = (offset.abs() / zero_step).round().clamp(max=LARGEST_OFFSET).int()
    nearest = (step.half().view(torch.int16) - low_bits + 2 ** (ZERO_BITS - 1)).clamp(min=0) & ~LARGEST_OFFSET
    magnitude = torch.where(step > 0, nearest + low_bits, 0).short().view(torch.float16)
    # A negative scale mirrors the grid, which is how the zero point moves the other way.
    return torch.where(offset < 0, -magnitude, magnitude)


def _symmetric_scales(low: torch.Tensor, high: torch.Tensor, clip: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    # The grid has one more level below zero than above; the sign turns that side to the largest weight.
    reach = zero_rule(scheme)[0] + clip / 2
    if scheme.bits >= POSITIVE_SCALES_FROM_BITS:
        step = torch.maximum(low.abs() / reach, high.abs() / (reach - 1))
    else:
        step = torch.where(high > -low, high, low) / -reach
    step = step.clamp(-LARGEST_SCALE, LARGEST_SCALE)
    spare = 2**PORTABLE_SPARE_BITS
    return ((step.half().view(torch.int16) + spare // 2) & -spare).view(torch.float16)


def round_to_grid(values: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest codes (as floats) to `values [..., n]` on the grids of `scales [...]`, and what they stand for."""
    step, zero = scales.float()[..., None], zero_points(scales, scheme)[..., None]
    inverse = torch.where(step == 0, 0.0, step.reciprocal())
    codes = torch.addcmul(zero, values, inverse).round_().clamp_(0, 2**scheme.bits - 1)
    return codes, (codes - zero).mul_(step)


def search(groups: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The best float16 scale for each group of float32 `[..., group_size]`."""
    if not native.takes(groups):
        return search_in_torch(groups, scheme)
    rows = groups.reshape(-1, scheme.group_size)
    # As a matrix with one group to a row. Without a column scale the core rotates nothing, whatever the size.
    single = Scheme(
        scheme.bits, scheme.group_size, min(scheme.rotation, BLOCK), len(rows), scheme.group_size, 0, scheme.code
    )
    data = rows.new_empty(single.data_shape, dtype=torch.int8)
    native.quantize(PackedWeight(single, data, None), rows, candidates(scheme.bits, scheme.group_size, scheme.portable))
    return (
        data[:, : scheme.head_bytes].contiguous().view(torch.float16).flatten()[: len(rows)].reshape(groups.shape[:-1])
    )


def _best_of(
    trials: torch.Tensor, rows: torch.Tensor, low: torch.Tensor, high: torch.Tensor, scheme: Scheme
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row the scale of the first of the best candidates, and its squared error."""
    clip, shift, kept = trials.unbind(1)
    if scheme.portable:
        scales = _symmetric_scales(low, high, clip, scheme)
    else:
        scales = _affine_scales(low, high, kept, shift, scheme)
    error, which = round_to_grid(rows, scales, scheme)[1].sub_(rows).square_().sum(-1).min(0)
    return scales.gather(0, which[None])[0], error


def search_in_torch(groups: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    rows = groups.reshape(-1, groups.shape[-1])
    low, high = rows.amin(-1).clamp(max=0), rows.amax(-1).clamp(min=0)
    best, least = torch.zeros_like(low, dtype=torch.float16), torch.full_like(low, torch.inf)
    at_once = 1 if rows.is_cpu else max(1, GPU_TRIALS_AT_ONCE // rows.numel())
    for trials in _trials(scheme.bits, scheme.group_size, scheme.portable, rows.device).split(at_once):
        scales, error = _best_of(trials, rows, low, high, scheme)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best.reshape(groups.shape[:-1])


def round_into(target: PackedWeight, weight: torch.Tensor) -> None:
    """Fills the data of one matrix whose column scale is already set."""
    if native.takes(weight):
        scheme = target.scheme
        native.quantize(target, weight, candidates(scheme.bits, scheme.group_size, scheme.portable))
        return
    for rows, strip in target.strips():
        groups = transform_weight(weight[rows], strip).unflatten(1, (strip.scheme.groups, -1))
        scales = search(groups, strip.scheme)
        codes, _ = round_to_grid(groups, scales, strip.scheme)
        strip.data.copy_(pack(codes.flatten(1).to(torch.uint8), scales, strip.scheme))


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


def round_group(values: torch.Tensor, lower: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """The codes `[group_size, rows]` and scales `[rows]` for one group of each row, and the values they stand for."""
    scales, top = search(values.T.contiguous(), scheme), 2**scheme.bits - 1
    step, zero = scales.float(), zero_points(scales, scheme)
    wanted = torch.addcmul(zero, values, torch.where(step == 0, 0.0, step.reciprocal()))
    # The search picked a grid that happens to suit plain rounding, which therefore often wins within the group.
    plain, fed_back = wanted.round().clamp_(0, top), _codes_with_feedback(wanted, lower, top)
    plain_loss, loss = ((lower.T @ (codes - wanted)).square_().sum(0) for codes in (plain, fed_back))
    codes = torch.where(loss < plain_loss, fed_back, plain)
    return codes, scales, (codes - zero).mul_(step)
