"""Writes the checkpoints of a new format version: `PYTHONPATH=tests python tests/checkpoints/add_version.py`.

Those of an older version are never written again. They stand for the files that users have. A checkpoint is written
in the oldest version that holds it, so the cases are those that need the newest.
"""

from pathlib import Path

import torch
from foreign import TOKENS, opened
from safetensors.torch import save_file

from hf_lowbit.formats.descriptor import FORMAT_VERSION

CASES = {"affine": "mlx", "ordered": "gptq-act-order", "experts": "gptq-mixture"}


def main():
    for name, source in CASES.items():
        folder = Path(__file__).with_name(f"v{FORMAT_VERSION}") / name
        folder.mkdir(parents=True)
        model = opened(source)
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        with torch.no_grad():
            # No kernel takes part, so the logits follow from the stored bytes and the float architecture alone.
            logits = model.dequantize()(TOKENS[:1]).logits
        save_file({"tokens": TOKENS[:1].contiguous(), "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
