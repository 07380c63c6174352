import pytest
import torch

from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.tiles import unpack
from hf_lowbit.formats.weight import dequantize
from hf_lowbit.methods import gptq, quantize_weight
from hf_lowbit.methods.gptq import UnusableStatistics, quantize_gptq
from hf_lowbit.methods.statistics import gather


def layer(out_features=40, in_features=200):
    """A weight, inputs that lie near a few directions, and more such inputs to judge it on."""
    draw = torch.Generator().manual_seed(0)
    directions = torch.randn(max(in_features // 10, 1), in_features, generator=draw)
    inputs = torch.randn(3000, len(directions), generator=draw) @ directions
    inputs += 0.05 * inputs.std() * torch.randn(inputs.shape, generator=draw)
    return torch.randn(out_features, in_features, generator=draw), inputs[:2500], inputs[2500:]


def output_error(packed, weight, inputs):
    return float((inputs.double() @ (dequantize(packed).double() - weight.double()).T).square().sum())


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 64), (4, 32), (4, -1), (5, 128), (6, 32), (8, 256)])
def test_feedback_lowers_the_error_on_unseen_inputs(bits, group_size, portable):
    weight, seen, unseen = layer()
    scheme = Scheme.for_shape(tuple(weight.shape), bits, group_size, portable=portable)
    packed = quantize_gptq(weight, scheme, gather([seen]))
    packed.check()
    assert output_error(packed, weight, unseen) < 0.6 * output_error(quantize_weight(weight, scheme), weight, unseen)


@pytest.mark.parametrize(("bits", "group_size"), [(2, "auto"), (3, 64), (4, 32), (4, "auto")])
def test_feedback_between_the_blocks_of_a_trellis_lowers_it_too(bits, group_size):
    weight, seen, unseen = layer()
    weight[0] = 0
    scheme = Scheme.for_shape(tuple(weight.shape), bits, group_size, code="trellis")
    packed = quantize_gptq(weight, scheme, gather([seen]))
    assert not dequantize(packed)[0].any()
    assert output_error(packed, weight, unseen) < 0.6 * output_error(quantize_weight(weight, scheme), weight, unseen)


def test_portable_scales_stay_exact_in_bfloat16():
    weight, seen, _ = layer()
    scheme = Scheme.for_shape(tuple(weight.shape), 4, portable=True)
    _, scales = unpack(quantize_gptq(weight, scheme, gather([seen])).data, scheme)
    assert torch.equal(scales.bfloat16().half(), scales)


@pytest.mark.parametrize(("weight_size", "input_size"), [(1e-25, 1.0), (1e25, 1.0), (1.0, 1e-15), (1.0, 1e15)])
def test_magnitudes_do_not_matter(weight_size, input_size):
    weight, seen, unseen = layer()
    scheme = Scheme.for_shape(tuple(weight.shape), 4)
    usual = output_error(quantize_gptq(weight, scheme, gather([seen])), weight, unseen)
    packed = quantize_gptq(weight * weight_size, scheme, gather([seen * input_size]))
    assert output_error(packed, weight * weight_size, unseen) / weight_size**2 == pytest.approx(usual, rel=0.2)


def test_flat_rows_and_inputs_that_calibration_never_saw_stay_close():
    weight, seen, _ = layer()
    weight[0], weight[1], weight[:, 5], seen[:, :50] = 0.0, 2.0, 0.0, 0.0
    packed = quantize_gptq(weight, Scheme.for_shape(tuple(weight.shape), 4), gather([seen]))
    assert (dequantize(packed) - weight)[:, :50].norm() < 0.2 * weight[:, :50].norm()
    assert not dequantize(packed)[0].any()


def test_rows_in_several_runs_and_shared_statistics_give_the_same_weight(monkeypatch):
    weight, seen, _ = layer(in_features=128)
    scheme, statistics = Scheme.for_shape(tuple(weight.shape), 4), gather([seen])
    before = statistics.hessian.clone()
    whole = quantize_gptq(weight, scheme, statistics)
    assert torch.equal(statistics.hessian, before)
    monkeypatch.setattr(gptq, "WEIGHTS_AT_ONCE", 1)
    in_runs = quantize_gptq(weight, scheme, statistics, overwrite=True)
    assert (whole.data != in_runs.data).float().mean() < 0.02  # a product of another shape may round a tie apart


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda inputs: inputs[:10], "fewer than 64 tokens"),
        (lambda inputs: inputs[:0], "fewer than 64 tokens"),
        (lambda inputs: inputs * 0, "fewer than 64 tokens"),
        (lambda inputs: inputs.index_fill(0, torch.tensor([3]), torch.inf), "not finite"),
    ],
)
def test_unusable_inputs_are_named(spoil, reason):
    weight, seen, _ = layer()
    with pytest.raises(UnusableStatistics, match=reason):
        quantize_gptq(weight, Scheme.for_shape(tuple(weight.shape), 4), gather([spoil(seen)]))


def test_a_matrix_that_cannot_be_factorized_is_named():
    weight, seen, _ = layer()
    statistics = gather([seen])
    statistics.hessian[0, 1] = statistics.hessian[1, 0] = 1e3 * statistics.hessian.max()
    with pytest.raises(UnusableStatistics, match="singular"):
        quantize_gptq(weight, Scheme.for_shape(tuple(weight.shape), 4), statistics)


def test_the_gram_matrix_is_the_sum_of_products_and_one_token_cannot_swamp_it():
    inputs = torch.randn(1500, 1100, generator=torch.Generator().manual_seed(0))
    hessian, expected = gather(inputs.split(1200)).hessian, inputs.T @ inputs
    torch.testing.assert_close(hessian / hessian.trace(), expected / expected.trace(), atol=1e-8, rtol=1e-3)
    inputs[0] *= 1e4
    assert (gather([inputs]).hessian - hessian).norm() < 0.1 * hessian.norm()
