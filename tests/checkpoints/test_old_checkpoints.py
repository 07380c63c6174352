"""Checkpoints that earlier releases wrote keep opening, and keep their meaning."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from tiny import load, logits, relative_error

from hf_lowbit import summary
from hf_lowbit.formats.descriptor import FORMAT_VERSION
from hf_lowbit.formats.scheme import WIDTHS

HERE = Path(__file__).parent
VERSIONS = [HERE / f"v{version}" for version in range(1, FORMAT_VERSION + 1)]


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("name", ["mixed", "portable", "experts"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_the_logits_are_the_recorded_ones(version, name, backend):
    expected = load_file(version / name / "expected.safetensors")
    model = load(version / name, backend=backend, int8_activations=False)
    assert relative_error(logits(model, expected["tokens"]), expected["logits"]) < 1e-5
    assert relative_error(logits(model.dequantize(), expected["tokens"]), expected["logits"]) < 1e-5


def test_the_first_version_covers_the_format():
    mixed, portable, experts = (load(HERE / "v1" / name) for name in ("mixed", "portable", "experts"))
    assert {layer.bits for layer in summary(mixed).layers} == {*WIDTHS}
    assert mixed.lm_head.weight_packed is mixed.model.embed_tokens.weight_packed
    assert mixed.model.layers[0].mlp.up_proj.bias.any() and portable.config.quantization_config.portable
    assert any(len(layer.shape) == 3 and layer.bits for layer in summary(experts).layers)
