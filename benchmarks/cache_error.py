"""The KL divergence from the float model with each `kv_bits`, over one long text that is read through the cache.

python benchmarks/cache_error.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from hf_lowbit import LowBitConfig, engine, quantize
from hf_lowbit.compat import CACHE_ARGUMENT


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--scored", type=int, default=1024, help="how many of the last tokens count")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text("utf-8"), return_tensors="pt", truncation=True, max_length=args.tokens)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    def predictions() -> torch.Tensor:
        given = {CACHE_ARGUMENT: DynamicCache(config=model.config), "logits_to_keep": args.scored}
        return model(tokens.input_ids, **given).logits[0].float().log_softmax(-1)

    expected = predictions()
    quantize(model, LowBitConfig())
    errors = []
    for kv_bits in (None, "auto"):
        engine.accelerate_on_cpu(model, LowBitConfig(kv_bits=kv_bits))
        errors.append(kl_div(predictions(), expected, reduction="none", log_target=True).sum(-1))
        print(f"kv_bits={kv_bits}: {errors[-1].mean():.4f}")
    added = errors[1] - errors[0]
    print(f"added: {added.mean():.4f}, with a standard error of {added.std() / len(added) ** 0.5:.4f}")


if __name__ == "__main__":
    main()
