"""Run by `torchrun` with a folder of checkpoints. Writes what each case gave on this rank."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DistributedConfig

from hf_lowbit import LowBitConfig, summary


def attempt(action):
    try:
        return action()
    except ValueError as error:
        return str(error)


def run(root, tokens, folder, fields, parallelism):
    model = AutoModelForCausalLM.from_pretrained(
        root / folder,
        quantization_config=LowBitConfig(compute_dtype="float32", int8_activations=False, **fields),
        distributed_config=DistributedConfig(**parallelism),
    )
    with torch.no_grad():
        logits = model(tokens).logits
        embeddings = model.get_input_embeddings()(tokens)
    model(inputs_embeds=embeddings.requires_grad_()).logits.square().sum().backward()
    return {
        "logits": logits,
        "gradient": embeddings.grad,
        "tokens": model.generate(tokens, max_new_tokens=3, do_sample=False),
        "packed_bytes": sum(layer.bytes for layer in summary(model).layers if layer.bits),
        "save": attempt(lambda: model.save_pretrained(root / "refused")),
        "dequantize": attempt(model.dequantize),
    }


def main(root):
    tokens, cases = torch.load(root / "tokens.pt"), json.loads((root / "cases.json").read_text())
    results = {name: attempt(lambda case=case: run(root, tokens, *case)) for name, case in cases.items()}
    torch.save(results, root / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
