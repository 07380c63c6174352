"""What can be shown on a CPU of quantizing on a GPU."""

import pytest
import torch
from tiny import relative_error

from hf_lowbit import formats
from hf_lowbit.backends import native, stored
from hf_lowbit.backends.bitblas.layout import LAYOUT
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.methods import grid, quantize_weight


@pytest.mark.parametrize("portable", [False, True])
def test_the_torch_path_keeps_to_the_weights_device(portable, monkeypatch):
    weight, scheme = torch.randn(40, 200).half(), Scheme.for_shape((40, 200), 4, portable=portable)
    by_core = relative_error(formats.dequantize(quantize_weight(weight, scheme)), weight)
    monkeypatch.setattr(native, "takes", lambda tensor: False)
    # A tensor made without naming its device now lands on another one, as it would beside a CUDA weight.
    with torch.device("meta"):
        restored = formats.dequantize(stored(LAYOUT.repack(quantize_weight(weight, scheme))))
    assert relative_error(restored, weight) == pytest.approx(by_core, rel=0.01)


@pytest.mark.parametrize("portable", [False, True])
def test_candidates_tried_at_once_give_the_same_scales(portable, monkeypatch):
    groups, scheme = torch.randn(3, 50, 32), Scheme.for_shape((1, 32), 4, portable=portable)
    one_by_one = grid.search_in_torch(groups, scheme)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for at_once in (7 * groups.numel(), 1 << 25):
        monkeypatch.setattr(grid, "GPU_TRIALS_AT_ONCE", at_once)
        assert torch.equal(grid.search_in_torch(groups, scheme), one_by_one)
