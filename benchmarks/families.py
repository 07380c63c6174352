"""Weights a second for each fused family, over Qwen3's: random weights at a small model's layer shapes.

Only the layers' weights count, and of a mixture only the experts that a token uses.

python benchmarks/families.py [gemma3_text lfm2 ...]
"""

import argparse
import statistics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from hf_lowbit import LowBitConfig, quantize, summary
from hf_lowbit_cli.bench.generation import timed_generate

LAYERS, VOCABULARY, PROMPT, NEW_TOKENS = 4, 256, 128, 24
FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
SLIDING = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 512}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
# Those of a family's model of about 0.5B to 1B; where it has none so small, Qwen3-0.6B's.
SHAPES = {
    "qwen3": ((1024, 3072, 16, 8, 128), {}),
    "llama": ((2048, 8192, 32, 8, 64), {"num_hidden_layers": 2}),
    "mistral": ((1024, 3072, 16, 8, 128), {}),
    "qwen2": ((896, 4864, 14, 2, 64), {}),
    "phi3": ((1024, 3072, 16, 8, 128), {}),
    "smollm3": ((1024, 3072, 16, 8, 128), {}),
    "granite": ((1024, 3072, 16, 8, 128), {}),
    "olmo2": ((2048, 8192, 16, 16, 128), {"num_hidden_layers": 2}),
    "gemma2": ((1024, 3072, 8, 4, 256), SLIDING),
    "gemma3_text": ((1152, 6912, 4, 1, 256), SLIDING),
    "gemma4_text": ((1536, 6144, 8, 1, 256), SLIDING | {"vocab_size_per_layer_input": VOCABULARY}),
    "gpt2": ((1280, 5120, 20, 20, 64), {}),
    "mixtral": ((1024, 1536, 16, 8, 128), EXPERTS),
    "qwen3_moe": (
        (1024, 3072, 16, 8, 128),
        {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 384},
    ),
    "granitemoe": ((1024, 512, 16, 8, 64), {"num_local_experts": 32, "num_experts_per_tok": 8}),
    "gpt_oss": ((1024, 1024, 16, 2, 64), SLIDING | {"num_local_experts": 12, "num_experts_per_tok": 4}),
    "lfm2": ((1536, 10240, 24, 8, 64), {"layer_types": ["conv", "conv", "full_attention", "conv"]}),
    "qwen3_5_text": ((1024, 3584, 8, 2, 256), {"linear_num_value_heads": 16}),
}


def build(family: str) -> tuple[PreTrainedModel, float]:
    """The packed model, and the weights that a token is multiplied by."""
    shape, fields = SHAPES[family]
    fields = dict(zip(FIELDS, shape, strict=True), num_hidden_layers=LAYERS) | fields
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields, **tokens), dtype=torch.float32)
    used = fields.get("num_experts_per_tok", 0)
    matrices = {
        name: p for name, p in model.named_parameters() if p.ndim > 1 and any(map(str.isdigit, name.split(".")))
    }
    weights = sum(p.numel() * (used / len(p) if ".experts." in name else 1) for name, p in matrices.items())
    return quantize(model.eval(), LowBitConfig()), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=[*SHAPES], help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    prompt = torch.randint(2, VOCABULARY, (1, PROMPT))

    def rates(model: PreTrainedModel, weights: float) -> tuple[float, float]:
        timing = timed_generate(model, prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[1]
        return timing.decode_rate * weights, timing.prefill_rate * weights

    baseline = build("qwen3")
    for family in args.families:
        model, weights = build(family)
        turns = [(rates(model, weights), rates(*baseline)) for _ in range(args.rounds + 1)][1:]
        ratios = [statistics.median(ours[phase] / theirs[phase] for ours, theirs in turns) for phase in (0, 1)]
        blocks = summary(model).blocks
        fused = f"{sum(block.fused for block in blocks)} of {len(blocks)} blocks fused"
        print(f"{family}: decode {ratios[0]:.2f}, prefill {ratios[1]:.2f}, {fused}", flush=True)


if __name__ == "__main__":
    main()
