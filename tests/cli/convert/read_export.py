"""Opens exported folders as someone without hf_lowbit would, and writes what it finds beside each."""

import sys
import traceback
from pathlib import Path

sys.modules["hf_lowbit"] = None  # importing it now fails


def read(folder):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model, info = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    with torch.no_grad():
        logits = model(**torch.load(folder.with_name("inputs.pt"))).logits
    if hasattr(model, "generate"):
        exec(
            (folder / "README.md")
            .read_text()
            .split("```python")[1]
            .split("```")[0]
            .replace('"out"', f"{str(folder)!r}")
        )
    return {"logits": logits, "weights": model.state_dict(), "problems": [str(v) for v in info.values() if v]}


if __name__ == "__main__":
    import torch

    for folder in map(Path, sys.argv[1:]):
        try:
            found = read(folder)
        except Exception:
            found = {"problems": [traceback.format_exc()]}
        torch.save(found, folder.with_name("found.pt"))
