"""Keeps a small change to a weight that was packed before, such as a merged adapter.

Such a weight is its old grid plus far less than a step, so rounding takes it back to where it was. A new grid would
keep the change, but add a second rounding error as large as the first. So the old grid stays, and just enough codes
move a step for the packed weight to hold the change in full. A table code's grid is its levels.
"""

import torch

from hf_lowbit.formats.grid import zero_points
from hf_lowbit.formats.rotation import rotate
from hf_lowbit.formats.scheme import TILE_ROWS, Scheme
from hf_lowbit.formats.table import TOP_LEVEL, TableCode
from hf_lowbit.formats.tiles import pack, unpack
from hf_lowbit.formats.weight import PackedWeight, coded_values, column_factors
from hf_lowbit.methods import grid, table
from hf_lowbit.methods.columns import transform_weight
from hf_lowbit.methods.data_free import search_for

SAMPLED_TILES = (1, 16)
"""Nearly every weight is ruled out by the first sample."""
FEWEST_SAMPLES = 256
NEAR_THE_GRID = 0.056
"""Mean squared distance from a level, in steps. Any other weight has 1/12, which the search lowers by a quarter."""
NEAR_THE_TABLE = 0.88
"""Of the usual squared error. A false alarm costs only time."""
ON_THE_TABLE = 0.14
"""Further off, the search finds too few of the old codes to tell the change from them."""
REFITS = 2
TILES_AT_ONCE = 32
BISECTIONS = 12
LARGEST_PUSH = 2.0**12


def _part(target: PackedWeight, weight: torch.Tensor, tiles: slice) -> tuple[PackedWeight, torch.Tensor]:
    """Some tiles, sharing the target's memory, and their float rows."""
    rows = torch.arange(target.scheme.tiles * TILE_ROWS, device="cpu").view(-1, TILE_ROWS)[tiles]
    rows = rows[rows < len(weight)]
    scheme = target.scheme._replace(out_features=len(rows))
    return PackedWeight(scheme, target.data[tiles], target.columns), weight[rows]


def _grouped(target: PackedWeight, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The transformed weight and its levels as float32 `[rows, groups, group_size]`, and the groups' scales."""
    codes, scales = unpack(target.data, target.scheme)
    if isinstance(rules := target.scheme.rules, TableCode):
        codes = rules.levels_of(codes, target.scheme.bits)
    values = transform_weight(weight, target).unflatten(1, (target.scheme.groups, -1))
    return values, codes.reshape(values.shape).float(), scales


def _in_steps(values: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The codes that the values would have if codes were not whole numbers."""
    step = scales.float()[..., None]
    return torch.where(step == 0, 0.0, values / step) + zero_points(scales, scheme)[..., None]


def _store(target: PackedWeight, codes: torch.Tensor, scales: torch.Tensor) -> None:
    target.data.copy_(pack(codes.flatten(1).to(torch.uint8), scales, target.scheme))


def _is_near_the_grid(target: PackedWeight, weight: torch.Tensor) -> bool:
    values, codes, scales = _grouped(target, weight)
    # Beside an outlier, any weights gather at zero or, once rotated, at their group's two ends.
    telling = (codes > codes.amin(-1, keepdim=True)) & (codes < codes.amax(-1, keepdim=True))
    if target.scheme.portable:
        telling &= codes != zero_points(scales, target.scheme)[..., None]
    squares = (_in_steps(values, scales, target.scheme) - codes)[telling].square()
    count = len(squares)
    # Three standard errors keep a small sample from passing by chance.
    return count >= FEWEST_SAMPLES and float(squares.mean()) * (1 + 3 / count**0.5) < NEAR_THE_GRID


def _is_near_the_table(target: PackedWeight, weight: torch.Tensor, share: float = NEAR_THE_TABLE) -> bool:
    values = transform_weight(weight, target)
    errors = (coded_values(target.data, target.scheme) - values).square().sum(1) / values.square().sum(1)
    return float(errors.nanmean()) < share * target.scheme.expected_error


def _round_with_new_signs(target: PackedWeight, weight: torch.Tensor) -> None:
    """Other signs give another rotation, under which the old codes are no nearer than any."""
    factors = column_factors(target)
    assert factors is not None
    coins = torch.randint(2, factors.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    factors *= (1 - 2 * coins).to(factors.device)
    search_for(target.scheme).round_into(target, weight)


def _nearest(wanted: torch.Tensor, offsets: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and levels nearest to `wanted + offsets`, where no offset counts for more than a step."""
    if scheme.rules.is_uniform:
        codes = offsets.clamp_(-1, 1).add_(wanted).round_().clamp_(0, 2**scheme.bits - 1)
        return codes, codes.clone()
    step = 2 * TOP_LEVEL / 2**scheme.bits
    return table.nearest(offsets.clamp_(-step, step).add_(wanted), scheme)


def _fitted(values: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Each group's least-squares line through its codes."""
    codes = codes - codes.mean(-1, keepdim=True)
    slope = (values * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp(min=1e-6)
    return torch.addcmul(values.mean(-1, keepdim=True), codes, slope)


def _recover_columns(sample: PackedWeight, weight: torch.Tensor) -> None:
    """Column scales that come from the rounded weight are a percent off the old ones, which is more than the change."""
    factors = column_factors(sample)
    assert factors is not None
    _, codes, _ = _grouped(sample, weight)
    scaled, correction = weight.float() / factors, torch.ones_like(factors, dtype=torch.float32)
    for _ in range(REFITS):
        values = transform_weight(weight / correction, sample).view_as(codes)
        held = rotate(_fitted(values, codes).flatten(1), sample.scheme.rotation)[:, : len(factors)]
        correction = ((held * scaled).sum(0) / held.square().sum(0)).nan_to_num(1.0).clamp(0.8, 1.25)
    # That leaves a common factor open. With the right one, every scale is a bfloat16 number again.
    gains = torch.linspace(0.95, 1.05, 501, dtype=torch.float32, device=weight.device)
    choices = gains[:, None] * (factors * correction)
    factors.copy_(choices[torch.cos(2 * torch.pi * 256 * choices.frexp().mantissa).sum(1).argmax()])


def _recover_scales(target: PackedWeight, weight: torch.Tensor) -> None:
    """The search goes by each group's range or deviation, which rounding and the change have blurred."""
    values, codes, scales = _grouped(target, weight)
    if not target.scheme.rules.is_uniform:
        levels = codes - TOP_LEVEL / 2
        scales = ((values * levels).sum(-1) / levels.square().sum(-1)).clamp(0, grid.LARGEST_SCALE).half()
        _store(target, table.nearest(_in_steps(values, scales, target.scheme), target.scheme)[0], scales)
        return
    choices = scales, grid.search(_fitted(values, codes), target.scheme)
    old, new = (grid.round_to_grid(values, one, target.scheme)[1].sub_(values).square_().sum(-1) for one in choices)
    scales = torch.where(old <= new, *choices)
    _store(target, grid.round_to_grid(values, scales, target.scheme)[0], scales)


def _low_rank_part(matrix: torch.Tensor) -> torch.Tensor:
    """What stands out from white noise, by the threshold of Gavish and Donoho (2014)."""
    if matrix.shape[0] > matrix.shape[1]:
        return _low_rank_part(matrix.T).T
    gram = matrix @ matrix.T
    gram.diagonal().add_(1e-6 * gram.diagonal().mean())  # LAPACK may not converge on many rows of zeros
    powers, vectors = torch.linalg.eigh(gram)
    aspect = matrix.shape[0] / matrix.shape[1]
    threshold = (0.56 * aspect**3 - 0.95 * aspect**2 + 1.82 * aspect + 1.43) ** 2 * powers.median()
    kept = vectors[:, powers > threshold]
    return kept @ (kept.T @ matrix)


def _apart_from(error: torch.Tensor, values: torch.Tensor, dim: int) -> torch.Tensor:
    return error - values * (error * values).sum(dim, True) / values.square().sum(dim, True).clamp(min=1e-30)


def _change(error: torch.Tensor, held: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The part of a rounding error that a fine-tune made, and not noise or the last bit of a scale."""
    error = _apart_from(error, held, -1).flatten(1)
    if size := scheme.rotation:
        error = rotate(_apart_from(rotate(error, size), rotate(held.flatten(1), size), 0), size)
    return _low_rank_part(error).view_as(held)


def _move_codes(target: PackedWeight, weight: torch.Tensor) -> None:
    """Rounds `weight + push * change`, with the push for each row at which its error has no part along the change."""
    values, codes, scales = _grouped(target, weight)
    wanted, step = _in_steps(values, scales, target.scheme), scales.float()[..., None]
    step = step / step.abs().mean(1, keepdim=True).clamp(min=1e-30)
    change = _change(
        (wanted - codes) * step, (codes - zero_points(scales, target.scheme)[..., None]) * step, target.scheme
    )
    direction, worth = torch.where(step == 0, 0.0, change / step), change * step
    if not target.scheme.rotation:
        # The largest changes would take every move, and without a rotation those lie in a few columns, which meet
        # the largest inputs. This makes a code's chance of moving proportional to its change.
        chances = torch.rand(
            wanted.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
        )
        direction /= LARGEST_PUSH**0.5 * chances.to(wanted.device).clamp_(min=1e-9)

    def rounded(log_push: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _nearest(wanted, direction * log_push.expm1(), target.scheme)

    def surplus(log_push: torch.Tensor) -> torch.Tensor:
        return rounded(log_push)[1].sub_(wanted).mul_(worth).sum((1, 2), keepdim=True)

    low = wanted.new_zeros(len(wanted), 1, 1)
    high = (low + LARGEST_PUSH).log()
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        is_short = surplus(middle) < 0
        low, high = torch.where(is_short, middle, low), torch.where(is_short, high, middle)
    # A row may need less than one move. Taking the nearer end would drop all such rows, so a fair share goes up.
    lots = (torch.arange(len(wanted), device=low.device).view_as(low) * 0.618034 + 0.5) % 1
    goes_up = (1 - lots) * surplus(low) + lots * surplus(high) < 0
    _store(target, rounded(torch.where(goes_up, high, low))[0], scales)


@torch.no_grad()
def keep_small_change(target: PackedWeight, weight: torch.Tensor) -> None:
    """For one matrix that has just been rounded. One that was never packed before is left as it is."""
    tiles = target.scheme.tiles
    strides = (-(-tiles // count) for count in SAMPLED_TILES)
    is_near = _is_near_the_grid if target.scheme.rules.is_uniform else _is_near_the_table
    if not all(is_near(*_part(target, weight, slice((n - 1) // 2, None, n))) for n in strides):
        return
    with torch.autocast(weight.device.type, enabled=False):
        # Every nth tile, so that the parts are alike in size and in kind.
        parts = -(-tiles // TILES_AT_ONCE)
        if target.columns is not None:
            for _ in range(REFITS):
                _recover_columns(*_part(target, weight, slice(0, None, parts)))
                search_for(target.scheme).round_into(target, weight)
        if not (target.scheme.rules.is_uniform or _is_near_the_table(target, weight, ON_THE_TABLE)):
            _round_with_new_signs(target, weight)
            return
        for first in range(parts):
            part, rows = _part(target, weight, slice(first, None, parts))
            _recover_scales(part, rows)
            _move_codes(part, rows)
