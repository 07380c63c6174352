"""Push a packed model to a private repository, and load it back: python examples/push_and_pull.py REPO [MODEL]

Log in first, with `hf auth login`.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig

if len(sys.argv) < 2:
    sys.exit(__doc__)
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=LowBitConfig(bits=4))
tokenizer = AutoTokenizer.from_pretrained(name)

repo = model.push_to_hub(sys.argv[1], private=True).repo_url.repo_id
tokenizer.push_to_hub(repo)

pulled = AutoModelForCausalLM.from_pretrained(repo)
inputs = tokenizer("The same weights give the same logits.", return_tensors="pt")
with torch.no_grad():
    print(f"{repo} gives the same logits:", torch.equal(pulled(**inputs).logits, model(**inputs).logits))
