import itertools

import pytest
import torch
from tiny import relative_error

from hf_lowbit.backends import native
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.table import TOP_LEVEL
from hf_lowbit.formats.trellis import DEVIATION_IN_LEVELS, LEVELS, Trellis
from hf_lowbit.formats.weight import dequantize
from hf_lowbit.methods import quantize_weight
from hf_lowbit.methods.repacking import ON_THE_TABLE, keep_small_change
from hf_lowbit.methods.table import round_into


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def packed(weight, bits=4, group_size="auto"):
    return quantize_weight(weight, Scheme.for_shape(weight.shape, bits, group_size, code="trellis"))


def least_ring_error(block, bits):
    """Of each row of `[rows, 32]`, over every closed path: one plain search from each state."""
    by_step = block.double().view(-1, 8, 4).transpose(1, 2).flatten(1)
    misses = (by_step[..., None] - (torch.tensor(LEVELS[bits]) - TOP_LEVEL / 2)).square().unflatten(2, (-1, 4)).amin(2)
    cost = torch.eye(8, dtype=torch.float64).log().neg().repeat(len(block), 1, 1)
    for step in range(32):
        after = torch.full_like(cost, torch.inf)
        for before, now, first, second in itertools.product((0, 1), repeat=4):
            old, new = before + 2 * now + 4 * first, now + 2 * first + 4 * second
            reached = cost[..., old] + misses[:, step, 2 * (before ^ first ^ second) + now, None]
            after[..., new] = torch.minimum(after[..., new], reached)
        cost = after
    return cost.diagonal(dim1=1, dim2=2).amin(1)


@pytest.mark.parametrize("bits", Trellis.widths)
def test_the_search_comes_within_three_percent_of_the_best_path(instruction_set, bits):
    block = gaussian(301, 32) * DEVIATION_IN_LEVELS[bits]
    codes, levels = (
        result.T for result in native.round_to_levels(block.T, Scheme.for_shape((16, 32), bits, code="trellis"))
    )
    assert torch.equal(Trellis().levels_of(codes.to(torch.uint8), bits) - TOP_LEVEL / 2, levels)
    found, least = (levels - block).double().square().sum(1), least_ring_error(block, bits)
    assert (found > least * (1 - 1e-6)).all() and found.sum() < 1.03 * least.sum()


@pytest.mark.parametrize("group_size", [32, 64, 256, -1])
@pytest.mark.parametrize("bits", Trellis.widths)
def test_the_error_is_what_a_size_budget_expects(bits, group_size):
    weight = gaussian(128, 1024)
    result = packed(weight, bits, group_size)
    assert relative_error(dequantize(result), weight) ** 2 == pytest.approx(result.scheme.expected_error, rel=0.05)


@pytest.mark.parametrize("bits", Trellis.widths)
def test_for_its_size_it_has_under_two_thirds_of_the_grids_error(bits):
    weight = gaussian(128, 1024)
    results = packed(weight, bits), quantize_weight(weight, Scheme.for_shape(weight.shape, bits))
    # Each bit a weight is worth a factor of four.
    trellis, grid = (
        relative_error(dequantize(r), weight) ** 2 * 4 ** (8 * r.data.nbytes / weight.numel()) for r in results
    )
    assert trellis < 2 / 3 * grid


@pytest.mark.parametrize("bits", Trellis.widths)
def test_any_shape_group_and_dtype(instruction_set, bits):
    for shape, group_size, dtype in [
        ((19, 7), 32, torch.float32), ((19, 288), 128, torch.bfloat16), ((3, 19, 576), "auto", torch.float16),
        ((19, 3420), 256, torch.float64), ((1, 4304), "auto", torch.bfloat16),
    ]:  # fmt: skip
        weight = gaussian(*shape).to(dtype)
        assert relative_error(dequantize(packed(weight, bits, group_size)), weight) < 1.4 / 2**bits


@pytest.mark.parametrize("columns", [256, 576])
@pytest.mark.parametrize("value", [9.0, 0.0, 1e-30, 1e5])
@pytest.mark.parametrize("where", [(5,), (slice(None), 5), (5, 5), (...,)], ids=["row", "column", "one", "all"])
def test_flat_rows_and_outliers_stay_finite_and_close(where, value, columns):
    weight = gaussian(48, columns)
    weight[where] = value
    error = (dequantize(packed(weight)) - weight).double().norm(dim=1)
    assert (error <= 0.15 * weight.double().norm(dim=1) + 1e-6).all()


@pytest.mark.parametrize("size", [0.003, 0.03, 0.1])
@pytest.mark.parametrize("bits", Trellis.widths)
def test_a_change_far_below_a_step_survives_packing_again(bits, size):
    noise = gaussian(512 + 512, 512)
    before = dequantize(packed(noise[:512], bits))
    change = noise[512:, :4] @ noise[512:, 4:8].T / 2
    weight = before + size * change
    again = packed(weight, bits)
    keep_small_change(again, weight)
    # What the rounding lost along the change, in standard errors. A weight that is rounded anew shrinks as a whole.
    error = dequantize(again) - weight
    error -= before * (error * before).sum() / before.square().sum()
    is_rounded_anew = size**2 > ON_THE_TABLE * again.scheme.expected_error
    shrinking = size * change.norm() * again.scheme.expected_error * is_rounded_anew
    lost = -(error * change).sum() / change.norm() - shrinking
    assert abs(lost / error.std()) < 4
    assert relative_error(dequantize(again), weight) ** 2 < 1.1 * again.scheme.expected_error


@pytest.mark.parametrize("bits", Trellis.widths)
def test_a_small_change_is_kept_without_a_second_error(bits):
    noise = gaussian(256 + 256, 256)
    before, change = dequantize(packed(noise[:256], bits)), 0.005 * noise[256:, :4] @ noise[256:, 4:8].T
    again = packed(before + change, bits)
    keep_small_change(again, before + change)
    assert ((dequantize(again) - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)
    assert relative_error(dequantize(again), before + change) ** 2 < 0.3 * again.scheme.expected_error


def test_a_weight_that_was_never_packed_is_rounded_once():
    weight = gaussian(64, 512)
    result = packed(weight)
    keep_small_change(result, weight)
    assert torch.equal(result.data, packed(weight).data)


def test_a_weight_that_the_core_cannot_read_in_place_gets_the_same_bytes(monkeypatch):
    weight = gaussian(40, 200)
    direct = packed(weight)
    copied = direct._replace(data=torch.zeros_like(direct.data))
    monkeypatch.setattr(native, "takes", lambda tensor: False)
    round_into(copied, weight)
    assert torch.equal(copied.data, direct.data)


def test_there_is_no_trellis_above_four_bits():
    with pytest.raises(ValueError, match="2 to 4 in the trellis code, not 5"):
        packed(gaussian(16, 64), 5)
