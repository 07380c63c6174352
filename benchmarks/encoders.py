"""Eight bits over float32 on models whose time goes to many rows at once. Weights are random, at the real shapes.

To limit both sides to AVX2, torch's matrix libraries must be told too:

HF_LOWBIT_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 \\
    python benchmarks/encoders.py
"""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
from transformers import (
    BertConfig,
    BertModel,
    GenerationMixin,
    PreTrainedModel,
    WhisperConfig,
    WhisperForConditionalGeneration,
)

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.backends import native
from hf_lowbit_cli.bench.kernel_timing import in_turns, timer

CPU = torch.device("cpu")


def embed(model: PreTrainedModel) -> None:
    model(input_ids=torch.arange(16 * 64).view(16, 64))


def transcribe(model: PreTrainedModel) -> None:
    """The encoder on 30 seconds, and 80 steps of the decoder."""
    lengths = {"min_new_tokens": 80, "max_new_tokens": 80}
    GenerationMixin.generate(model, torch.randn(1, 80, 3000), **lengths)  # Whisper's own needs a real model's settings


def speedup(model: PreTrainedModel, work: Callable[[PreTrainedModel], None], rounds: int) -> float:
    models = {"float32": model.eval(), "packed": quantize(copy.deepcopy(model), LowBitConfig(8))}
    seconds = in_turns({name: timer([functools.partial(work, one)], CPU) for name, one in models.items()}, rounds)
    return seconds["float32"] / seconds["packed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(f"{native.active_instruction_set()} kernels, {torch.get_num_threads()} threads")
    bert = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))
    print(f"all-MiniLM-L6-v2, 16 texts of 64 tokens: {speedup(bert, embed, rounds):.2f}", flush=True)
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    whisper = WhisperForConditionalGeneration(WhisperConfig.from_dict({"d_model": 512, **halves}))
    print(f"whisper-base, 30 seconds and 80 tokens: {speedup(whisper, transcribe, rounds):.2f}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
