import pytest
import torch
from tiny import relative_error

from hf_lowbit.backends import native
from hf_lowbit.formats.scheme import WIDTHS, Scheme
from hf_lowbit.formats.tiles import unpack
from hf_lowbit.formats.weight import dequantize
from hf_lowbit.methods import grid, quantize_weight


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02


def round_trip(weight, bits=4, group_size="auto", portable=False):
    return dequantize(quantize_weight(weight, Scheme.for_shape(weight.shape, bits, group_size, portable=portable)))


def round_to_nearest(weight, bits, group_size):
    groups = weight.reshape(-1, group_size)
    low = groups.amin(1, keepdim=True)
    step = (groups.amax(1, keepdim=True) - low) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).reshape(weight.shape)


@pytest.fixture(params=["native", "torch"])
def implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "takes", lambda tensor: False)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_it_beats_plain_rounding_at_the_same_size(implementation, bits):
    weight = gaussian(128, 512)
    assert relative_error(round_trip(weight, bits), weight) < 0.83 * relative_error(
        round_to_nearest(weight, bits, 64), weight
    )


def test_portable_scales_are_positive_at_8_bits(implementation):
    weight = torch.cat([gaussian(16, 128), gaussian(8, 128).abs(), -gaussian(7, 128).abs(), torch.zeros(1, 128)])
    packed = quantize_weight(weight, Scheme.for_shape(weight.shape, 8, 64, portable=True))
    assert not unpack(packed.data, packed.scheme)[1].signbit().any()
    assert relative_error(dequantize(packed), weight) < 0.53 * relative_error(round_trip(weight, 7, 64, True), weight)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_any_shape_group_and_dtype(instruction_set, bits, portable):
    for columns, group_size, dtype in [
        (7, 32, torch.float32), (288, 128, torch.bfloat16), (576, -1, torch.float16),
        (3420, 256, torch.float32), (4304, 64, torch.bfloat16),
    ]:  # fmt: skip
        weight = gaussian(19, columns).to(dtype)
        # A uniform grid over six deviations has this error.
        assert relative_error(round_trip(weight, bits, group_size, portable), weight) < 2.1 / 2**bits


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_native_search_agrees_with_torch(instruction_set, bits, portable):
    scheme, groups = Scheme.for_shape((1, 64), bits, 64, portable=portable), gaussian(3, 111, 64) * 50
    groups[0, :20] += 3
    groups[1, 0] = 0
    found, expected = grid.search(groups, scheme), grid.search_in_torch(groups, scheme)
    assert (found == expected).float().mean() > 0.98
    errors = [relative_error(grid.round_to_grid(groups, scales, scheme)[1], groups) for scales in (found, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.005)


def test_native_powers(instruction_set):
    weight, scale = gaussian(37, 100).bfloat16(), gaussian(100).abs() + 0.01
    weight[3] = 0
    squares = (weight.double() / scale).square()
    rows, columns = native.powers(weight, scale)
    assert relative_error(rows, squares.mean(1)) < 1e-6
    assert relative_error(columns, (squares / squares.mean(1, keepdim=True)).nan_to_num().mean(0)) < 1e-6


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("value", [9.0, 0.0, 1e-30, 1e5])
@pytest.mark.parametrize("where", ["row", "column", "all"])
def test_flat_rows_and_columns_stay_finite_and_close(implementation, where, value, portable):
    weight = gaussian(48, 256)
    weight[{"row": (5,), "column": (slice(None), 5), "all": (...,)}[where]] = value
    restored = round_trip(weight, portable=portable)
    assert restored.isfinite().all()
    # Each row on its own, so that a huge one cannot hide the loss of the others.
    assert ((restored - weight).double().norm(dim=1) <= 0.12 * weight.double().norm(dim=1) + 1e-6).all()


def test_column_scales_protect_small_columns(implementation):
    weight = (
        gaussian(256, 256) * torch.logspace(-1, 1, 256)[torch.randperm(256, generator=torch.Generator().manual_seed(0))]
    )
    inputs = gaussian(64, 256) / weight.std(0)
    errors = [relative_error(inputs @ round_trip(weight, portable=flag).T, inputs @ weight.T) for flag in (False, True)]
    assert errors[0] < errors[1] / 2


def test_portable_scales_are_exact_in_bfloat16():
    scales = grid.search(gaussian(500, 32), Scheme.for_shape((1, 32), 4, portable=True))
    assert scales.all() and torch.equal(scales.bfloat16().float(), scales.float())


def test_the_result_does_not_depend_on_threads():
    weight, threads, results = gaussian(300, 512), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(round_trip(weight))
    torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "NaN"), (-torch.inf, "infinite"), (1e7, "reaches only")])
def test_what_cannot_be_held_is_refused(value, message):
    weight = gaussian(16, 64)
    weight[3, 3] = value
    with pytest.raises(ValueError, match=message):
        round_trip(weight, portable=True)
