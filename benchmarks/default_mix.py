"""What the mix of a plain width costs in speed, and the sensitivities that it is chosen by."""

import functools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
import generation
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig, summary
from hf_lowbit.backends import native
from hf_lowbit.methods import columns
from hf_lowbit.nn.weights import LayerWeight, find_weights
from hf_lowbit.planning.recipe.assignment import assign
from hf_lowbit.planning.recipe.sensitivity import expected_sensitivity
from hf_lowbit.text.tables import table
from hf_lowbit_cli.evaluate.quality import read_windows


def speed(models: Sequence[str], *, bits: int = 4, rounds: int = 7, loads: int = 2) -> None:
    """The mix over uniform layers, in turns. HF_LOWBIT_ISA=avx2 chooses other kernels, and so another mix."""
    rows = [[native.active_instruction_set(), "MiB", "decode", "prefill", "time to quantize"]]
    for name in models:
        loaded: dict[str, Any] = {}

        def load(codebook: str, name: str = name, loaded: dict[str, Any] = loaded) -> float:
            start, config = time.perf_counter(), LowBitConfig(bits, codebook=codebook)
            loaded[codebook] = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
            return time.perf_counter() - start

        seconds = common.in_turns({code: functools.partial(load, code) for code in ("auto", "grid")}, loads)
        row = [name, " / ".join(f"{summary(model).bytes / 2**20:.0f}" for model in loaded.values())]
        for rate in (generation.decoding, functools.partial(generation.prefill, prompts=generation.tokens(1, 256))):
            rates = common.in_turns({code: rate(model) for code, model in loaded.items()}, rounds, warmup=1)
            row.append(f"{common.median_ratio(rates['auto'], rates['grid']):.2f}")
        rows.append([*row, f"{min(seconds['auto']) / min(seconds['grid']):.2f}"])
    print(table(rows, figures_from=1))


def _curvature(weight: LayerWeight) -> float:
    """The squared gradient, weighted by the variance that rounding gives each weight, per unit of relative error."""
    values, gradient = (one.mT if weight.transposed else one for one in (weight.tensor.data, weight.tensor.grad))
    total = 0.0
    for matrix, slope in zip(*(one.reshape(-1, *one.shape[-2:]) for one in (values, gradient)), strict=True):
        factors = columns.balance(matrix.contiguous(), float(matrix.abs().max()))
        total += float((matrix / factors).square().mean(1) @ slope.square() @ factors.square())
    return total


@torch.enable_grad()
def sensitivity(model: str, text: Path, *, windows: int = 6, window_tokens: int = 192) -> None:
    """Each weight's KL divergence per unit of relative squared error, from gradients and by the rule."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assignment, weights = assign(loaded, LowBitConfig(), 4, loaded=True), find_weights(loaded)
    measured: dict[str, list[float]] = {name: [] for name in assignment.targets}
    torch.manual_seed(0)
    for window in read_windows(str(text), AutoTokenizer.from_pretrained(model), windows, window_tokens):
        loaded.zero_grad()
        predicted = torch.distributions.Categorical(logits=loaded(window[None]).logits)
        predicted.log_prob(predicted.sample()).sum().backward()
        for name, own in measured.items():
            own.append(_curvature(weights[name]) / 2 / len(window))
    means, rule = (
        {name: statistics.mean(own) for name, own in measured.items()},
        expected_sensitivity(loaded, assignment),
    )
    unit = statistics.median(means[name] / rule[name] for name in means)
    rows = [[name, f"{means[name]:.3f}", f"{unit * rule[name]:.3f}"] for name in means]
    print(table([["", "measured", "by the rule"], *rows], figures_from=1))


if __name__ == "__main__":
    common.main(__doc__, speed, sensitivity)
