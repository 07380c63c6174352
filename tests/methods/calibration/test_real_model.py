"""The gains on a trained model, at the bounds that docs/quality.md reports against."""

import inspect
import textwrap

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig, summary
from hf_lowbit_cli.evaluate.quality import compare, window_logits

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def measure():
    windows = torch.tensor(AutoTokenizer.from_pretrained(NAME)(inspect.getsource(textwrap)).input_ids[:1024]).view(
        2, -1
    )
    expected = list(window_logits(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), windows))

    def divergence_and_bytes(**fields):
        model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=LowBitConfig(**fields))
        return compare(window_logits(model, windows), expected, windows).kl_divergence, summary(model).bytes

    return divergence_and_bytes


def test_self_calibration_removes_a_quarter_of_the_error_at_least(measure):
    assert measure(calibration="self")[0] < 0.75 * measure()[0]


@pytest.mark.parametrize(("bits", "calibration"), [(3, None), (4, None), (4, "self")])
def test_mixed_widths_beat_uniform_ones_of_the_same_size(measure, bits, calibration):
    uniform, size = measure(bits=bits, calibration=calibration)
    assert measure(max_size=size, calibration=calibration)[0] < 0.85 * uniform
