"""The search for a table code. Its kernels are in the CPU core, so a weight on another device comes over for it."""

import torch

from hf_lowbit.backends import native
from hf_lowbit.formats.scheme import BLOCK, Scheme
from hf_lowbit.formats.table import TOP_LEVEL, TableCode
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.methods.grid import LARGEST_SCALE

SCALES_TRIED = (0.91, 0.97, 1.03, 1.09)
"""Relative to the scale that suits a group's deviation."""


def _deviation_in_levels(scheme: Scheme) -> float:
    assert isinstance(scheme.rules, TableCode)
    return scheme.rules.deviation_in_levels[scheme.bits]


def round_into(target: PackedWeight, weight: torch.Tensor) -> None:
    """Fills the data of one matrix whose column scale is already set."""
    candidates = [(share / _deviation_in_levels(target.scheme), 0.0) for share in SCALES_TRIED]
    if native.takes(weight):
        native.quantize(target, weight, candidates)
        return
    assert target.columns is not None
    columns = target.columns.cpu()
    for rows, strip in target.strips():
        packed = PackedWeight(strip.scheme, torch.empty_like(strip.data, device="cpu"), columns)
        native.quantize(packed, weight[rows].cpu().float(), candidates)
        strip.data.copy_(packed.data)


def nearest(wanted: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and levels nearest to float32 `[..., n * BLOCK]`, which runs from 0 to `TOP_LEVEL` as they do."""
    codes, levels = native.round_to_levels((wanted - TOP_LEVEL / 2).reshape(-1, BLOCK).T.cpu(), scheme)
    return codes.T.reshape_as(wanted).to(wanted.device), levels.T.reshape_as(wanted).to(wanted.device) + TOP_LEVEL / 2


def _deviation(values: torch.Tensor) -> torch.Tensor:
    """Of each column, or more where its fourth moment shows long tails, which the top level would clip."""
    squares = values.square()
    by_tails = squares.square().sum(0) / (3 * squares.sum(0) + 1e-30)
    return torch.maximum(squares.mean(0), by_tails).sqrt()


def _codes_with_feedback(wanted: torch.Tensor, lower: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """Codes for `wanted [group_size, n]`, which is in levels, from the last block to the first, and their errors."""
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for stop in range(len(wanted), 0, -BLOCK):
        here = slice(stop - BLOCK, stop)
        owed = torch.linalg.solve_triangular(lower[here, here].T, lower[stop:, here].T @ errors[stop:], upper=True)
        codes[here], levels = native.round_to_levels((wanted[here] + owed).cpu(), scheme)
        torch.sub(wanted[here], levels.to(wanted.device), out=errors[here])
    return codes, errors


def round_group(values: torch.Tensor, lower: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """The codes and scales for `values [group_size, rows]` with the least `|lower.T @ error|`, and what they give."""
    suited = _deviation(values) / _deviation_in_levels(scheme)
    best_codes, best_scales, rounded = torch.zeros_like(values), torch.zeros_like(suited), torch.zeros_like(values)
    least = torch.full_like(suited, torch.inf)
    for share in SCALES_TRIED:
        scales = (suited * share).clamp(max=LARGEST_SCALE).half().float()
        codes, errors = _codes_with_feedback(values * torch.where(scales > 0, 1 / scales, 0.0), lower, scheme)
        loss = (lower.T @ errors.mul_(scales)).square_().sum(0)
        better = (loss < least) & (scales > 0)
        best_codes, rounded = torch.where(better, codes, best_codes), torch.where(better, values - errors, rounded)
        best_scales, least = torch.where(better, scales, best_scales), torch.where(better, loss, least)
    return best_codes, best_scales.half(), rounded
