"""Writes the checkpoints of a new format version: `PYTHONPATH=tests python tests/checkpoint/stored/add_version.py`.

Those of an older version are never written again. They stand for the files that users have. A checkpoint is written
in the oldest version that holds it, so the cases are those that need the newest.
"""

import functools
from pathlib import Path

import torch
from foreign import TOKENS, opened
from safetensors.torch import save_file
from tiny import tiny_model

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.formats.descriptor import FORMAT_VERSION

IMPORTS = {"affine": "mlx", "ordered": "gptq-act-order", "experts": "gptq-mixture"}


def trellis():
    overrides = {"q_proj": {"bits": 2}, "k_proj": {"bits": 4, "group_size": 32}, "v_proj": {"bits": 5}}
    model = tiny_model(
        "mixtral", num_hidden_layers=1, num_local_experts=2, intermediate_size=256, initializer_range=0.1
    )
    return quantize(model, LowBitConfig(3, codebook="trellis", embedding_bits=4, overrides=overrides))


CASES = {name: functools.partial(opened, source) for name, source in IMPORTS.items()} | {"trellis": trellis}


def main():
    for name, make in CASES.items():
        folder = Path(__file__).with_name(f"v{FORMAT_VERSION}") / name
        if folder.exists():
            continue
        model = make()
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        with torch.no_grad():
            # No kernel takes part, so the logits follow from the stored bytes and the float architecture alone.
            logits = model.dequantize()(TOKENS[:1]).logits
        save_file({"tokens": TOKENS[:1].contiguous(), "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
