"""Writes the checkpoints of a new format version: `PYTHONPATH=tests python tests/checkpoints/add_version.py`.

Those of an older version are never written again. They stand for the files that users have.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tiny import TOKENS, tiny_model

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.formats.descriptor import FORMAT_VERSION

EVERY_WIDTH = {
    "q_proj": {"bits": 2},
    "k_proj": {"bits": 3, "group_size": 64},
    "v_proj": {"bits": 5, "group_size": -1},
    "o_proj": {"bits": 7, "group_size": 128},
    "gate_proj": {"bits": 8},
    "down_proj": {"group_size": 256},
}
CASES = {
    "mixed": (
        {"model_type": "llama", "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"embedding_bits": 6, "overrides": EVERY_WIDTH},
    ),
    "portable": ({"model_type": "gpt2"}, {"portable": True, "overrides": {"c_fc": {"bits": 3}}}),
    "experts": ({"model_type": "mixtral"}, {"modules_to_not_convert": ["k_proj"]}),
}


def main():
    for name, (fields, settings) in CASES.items():
        folder = Path(__file__).with_name(f"v{FORMAT_VERSION}") / name
        folder.mkdir(parents=True)
        model = quantize(tiny_model(**fields, num_hidden_layers=1, initializer_range=0.1), LowBitConfig(**settings))
        model.save_pretrained(folder, max_shard_size="60kB" if name == "mixed" else "1GB")
        with torch.no_grad():
            # No kernel takes part, so the logits follow from the stored bytes and the float architecture alone.
            logits = model.dequantize()(TOKENS[:1]).logits
        save_file({"tokens": TOKENS[:1].contiguous(), "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
